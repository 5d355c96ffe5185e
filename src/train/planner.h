// What a run's start asks of the planner, which is built on top of this folder.
#pragma once

#include <string>
#include <vector>

#include "deck/settings.h"
#include "engine/engine.h"
#include "engine/memory_plan.h"

namespace weft {

/// A job that is about to start.
struct Launched {
  World& world;
  Device& device;
  Network& network;
};

struct Forecast {
  double tokens_per_s = 0;
  std::vector<std::string> advice;
};

class Planner {
 public:
  Planner() = default;
  Planner(const Planner&) = delete;
  Planner& operator=(const Planner&) = delete;
  virtual ~Planner() = default;

  /// Collective. Gives the deck's open keys their values, alike on all ranks, in both `settings`
  /// and `options`. It may connect the groups. Returns a record of the choice. If a later call
  /// gets that as `earlier`, on the same ranks and GPU, it keeps the choice while that fits.
  virtual std::string choose(const Launched& job, Settings& settings, EngineOptions& options,
                             const std::string& earlier) = 0;

  /// Lets this rank's kernels make room for its collectives, by estimating how long each takes.
  virtual void watch_calls(const Launched& job, const Settings& settings) = 0;

  /// Estimates the speed of the chosen layout, without communicating.
  virtual Forecast forecast(const Launched& job, const Settings& settings,
                            const EngineOptions& options) = 0;
};

}  // namespace weft
