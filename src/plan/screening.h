// A rough and hopeful view of a layout, from one block's dry run. It takes microseconds, and tells
// the search which layouts deserve a dry run of their own.
#pragma once

#include <array>
#include <map>

#include "plan/job.h"

namespace weft {

struct Prospect {
  double step_seconds = 0;
  double device_bytes = 0;
};

/// Serves jobs that differ from its first only in layout, micro-batch and memory keys.
class Screening {
 public:
  explicit Screening(const ModelConfig& config);

  /// Both figures are meant to lie a little below those of a full plan.
  Prospect judge(const Job& job);
  /// A closer figure, which takes a millisecond: it plays the pipeline's schedule.
  double play(const Job& job);

 private:
  /// For one micro-batch.
  struct Units {
    std::array<double, 2> block_seconds{};  ///< By direction.
    std::array<double, 2> head_seconds{};   ///< The embedding's too.
    double block_bytes = 0;
  };

  struct State;

  const Units& units_of(const Job& job);
  const std::vector<int64_t>& blocks_of(const Job& job);
  State state_of(const Job& job) const;

  double expert_parameters_ = 0;
  double other_parameters_ = 0;
  std::map<std::array<int64_t, 6>, Units> units_;
  std::map<std::pair<int, int>, std::vector<int64_t>> blocks_;
};

}  // namespace weft
