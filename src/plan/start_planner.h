#pragma once

#include "train/planner.h"

namespace weft {

/// Plans for the GPU, the nodes and the free memory that a job has really got. Rank 0 chooses, and
/// tells the others.
class StartPlanner final : public Planner {
 public:
  std::string choose(const Launched& job, Settings& settings, EngineOptions& options,
                     const std::string& earlier) override;
  void watch_calls(const Launched& job, const Settings& settings) override;
  Forecast forecast(const Launched& job, const Settings& settings,
                    const EngineOptions& options) override;
};

}  // namespace weft
