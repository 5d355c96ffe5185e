#include "kernels/runtime/tuner.h"

#include <algorithm>
#include <limits>

namespace weft {
namespace {

// Each candidate is timed several times, because its first run includes loading the kernel.
constexpr int rounds = 3;

}  // namespace

Tuner::Tuner(int candidates) : seconds_(candidates, std::numeric_limits<double>::infinity()) {}

bool Tuner::trying() const { return candidates() > 1 && started_ < rounds * candidates(); }

void Tuner::read_trials(Backend& backend) {
  for (; !trials_.empty() && backend.happened(trials_.front().stop); trials_.pop_front()) {
    const Trial& trial = trials_.front();
    double& seconds = seconds_[trial.candidate];
    seconds = std::min(seconds, backend.seconds_between(trial.start, trial.stop));
    best_ = narrow(std::min_element(seconds_.begin(), seconds_.end()) - seconds_.begin());
  }
}

}  // namespace weft
