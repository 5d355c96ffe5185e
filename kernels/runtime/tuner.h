#pragma once

#include <deque>
#include <vector>

#include "kernels/runtime/backend.h"

namespace weft {

/// Finds the fastest of several ways to do the same work, at no cost in waiting: real calls take
/// turns among the candidates, and their times are read once the device has passed them.
class Tuner {
 public:
  Tuner() = default;
  explicit Tuner(int candidates);

  /// Calls work(candidate) once. It runs on the compute stream.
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

  std::vector<double> seconds_;  ///< The least that each candidate has taken.
  std::deque<Trial> trials_;
  int started_ = 0;
  int best_ = 0;
};

}  // namespace weft
