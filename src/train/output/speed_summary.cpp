#include "train/output/speed_summary.h"

#include <algorithm>

#include "base/units.h"

namespace weft {
namespace {

/// These load kernels and tune GEMMs, so they are left out if any other step follows.
constexpr int64_t starting_steps = 3;
constexpr int64_t steps_between_samples = 100;

}  // namespace

SpeedSummary::SpeedSummary(Device& device, const Mesh& mesh, double planned_tokens_per_s)
    : device_(device), purposes_(mesh), planned_tokens_per_s_(planned_tokens_per_s) {}

void SpeedSummary::begin_step() {
  if (steps_ == starting_steps) seconds_ = tokens_ = 0;
  if (steps_ != 0 && steps_ % steps_between_samples != starting_steps) return;
  clock_.reset();
  clock_.emplace(device_);
  clocked_steps_ = 0;
}

void SpeedSummary::end_step(double seconds, int64_t tokens) {
  ++steps_;
  seconds_ += seconds;
  tokens_ += static_cast<double>(tokens);
  if (!clock_) return;
  // The first of the two steps only lets the clock see the all-gathers that the second waits for.
  const std::vector<Lap> laps = clock_->take();
  if (++clocked_steps_ == 1) return;
  clock_.reset();
  if (steps_ == starting_steps + 2) {
    waited_ = {};
    clocked_seconds_ = 0;
  }
  for (const Lap& lap : laps) {
    clocked_seconds_ += lap.seconds;
    for (const Stall& stall : lap.stalls) waited_[purposes_.of(stall.errand)] += stall.seconds;
  }
}

void SpeedSummary::pause() { clock_.reset(); }

std::optional<std::string> SpeedSummary::finish(World& world) {
  clock_.reset();
  if (steps_ == 0) return std::nullopt;
  std::vector<double> sums(waited_.values.begin(), waited_.values.end());
  sums.push_back(clocked_seconds_);
  world.sum(sums);
  std::copy_n(sums.begin(), waited_.values.size(), waited_.values.begin());

  const double rate = tokens_ / seconds_;
  std::string line = fmt::format("speed   {} tokens/s", format_count(rate));
  if (planned_tokens_per_s_ > 0) {
    line += fmt::format(", {:.0f}% of the plan's {} of {}", 100 * rate / planned_tokens_per_s_,
                        device_.options().gpu ? "estimate" : "guess",
                        format_count(planned_tokens_per_s_));
  }
  if (sums.back() > 0) line += "; waiting for " + describe_waiting(waited_, sums.back());
  return line;
}

}  // namespace weft
