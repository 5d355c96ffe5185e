// Estimates a layout roughly and optimistically from the dry run of one block. It takes
// microseconds, and tells the search which layouts deserve a full dry run.
#pragma once

#include <array>
#include <map>

#include "plan/job.h"

namespace weft {

struct Prospect {
  double step_seconds = 0;
  double device_bytes = 0;
};

/// All jobs given to one Screening may differ only in their layout, micro-batch and memory keys.
class Screening {
 public:
  explicit Screening(const ModelConfig& config);

  /// Both figures are meant to lie a little below those of a full plan.
  Prospect judge(const Job& job);
  /// Returns a closer estimate of a step by simulating the pipeline schedule, in about a
  /// millisecond.
  double simulate_step(const Job& job);

 private:
  /// The costs of one block and of the head, for one micro-batch.
  struct Units {
    std::array<double, 2> block_seconds{};  ///< Indexed by Direction.
    std::array<double, 2> head_seconds{};   ///< Includes the embedding.
    double block_bytes = 0;
  };

  struct State;

  const Units& units_of(const Job& job);
  const std::vector<double>& blocks_of(const Job& job);
  State state_of(const Job& job) const;

  double expert_parameters_ = 0;
  double other_parameters_ = 0;
  double trained_ = 1;  ///< The fraction of the parameters that is not frozen.
  std::map<std::array<int64_t, 6>, Units> units_;
  std::map<std::pair<int, int>, std::vector<double>> blocks_;
};

}  // namespace weft
