// Times a job of many ranks by running single ranks of it on one device.
#pragma once

#include "plan/rehearsed_rank.h"
#include "plan/speed.h"

namespace weft {

struct RehearsalOptions {
  /// With a rank, every stage is taken to be like that rank's.
  std::optional<int> rank;
  /// The timed steps of each rank. By default they are as many as fill a few seconds.
  std::optional<int64_t> steps;
  RankConditions conditions;
};

struct Rehearsal {
  struct Rank {
    int rank = 0;
    std::vector<int> stages;  ///< Those that it stands for.
    int64_t steps = 0;
    double busy_seconds = 0;  ///< Its time in a whole step, without the waits for other stages.
    int64_t device_bytes = 0;
    std::string profile;  ///< The table of run.profile, if that is set.
  };

  Job job;
  RehearsalOptions options;
  std::string device;
  int64_t timed_micro_batches = 0;
  std::vector<Rank> ranks;
  bool is_finite = true;

  Speed speed;
  Speed planned;
  /// The seconds of a step in which a rank waits for links, as means over the stages. The
  /// pipeline's are what its messages add to the bubble.
  ByPurpose<double> exposed;
  int64_t device_bytes = 0;
};

/// Refuses a job whose ranks do not fit the job's machine, or this device.
Rehearsal rehearse(const Job& job, Device& device, const RehearsalOptions& options);

std::string rehearsal_text(const Rehearsal& rehearsal);
std::string rehearsal_json(const Rehearsal& rehearsal);

}  // namespace weft
