// Looks for the fastest layouts that fit.
#pragma once

#include "plan/choices.h"
#include "plan/job_plan.h"

namespace weft {

/// A choice must leave its experts room for this multiple of their even load.
constexpr double least_routing_room = 1;

struct RankedChoice {
  Choice choice;
  Speed speed;
  int64_t device_bytes = 0;
};

struct SearchResult {
  /// The best choice for each of the best meshes, fastest first.
  std::vector<RankedChoice> ranking;
  JobPlan best;
  int64_t considered = 0;
  int64_t dry_runs = 0;
  bool gave_up = false;  ///< Whether it reached the limit of dry runs with promising layouts left.
};

/// The job's own layout need not be valid. Refuses if no layout fits.
SearchResult search_layouts(const Job& job, const SearchSpace& space);

}  // namespace weft
