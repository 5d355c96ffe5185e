#pragma once

#include <deque>
#include <vector>

#include "kernels/runtime/backend.h"

namespace weft {

/// An autotuner that never blocks the host. Real calls rotate through the candidates, and each
/// timing is read once its events have completed. Later calls use the fastest candidate.
class Tuner {
 public:
  Tuner() = default;
  explicit Tuner(int candidates);

  /// Calls work(candidate) exactly once. The work must run on the compute stream.
  template <class Work>
  void run(Backend& backend, const Work& work) {
    read_trials(backend);
    if (!trying()) return work(best_);
    Trial trial{started_++ % candidates(), backend.record_time(Stream::Role::compute)};
    work(trial.candidate);
    trial.stop = backend.record_time(Stream::Role::compute);
    trials_.push_back(std::move(trial));
  }

 private:
  struct Trial {
    int candidate = 0;
    Event start;
    Event stop;
  };

  int candidates() const { return static_cast<int>(seconds_.size()); }
  bool trying() const;
  void read_trials(Backend& backend);

  std::vector<double> seconds_;  ///< The shortest time measured for each candidate.
  std::deque<Trial> trials_;
  int started_ = 0;
  int best_ = 0;
};

}  // namespace weft
