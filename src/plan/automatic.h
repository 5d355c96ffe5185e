// Gives values to the keys that a deck leaves open: train.micro-batch = auto, and parallel.auto.
#pragma once

#include "plan/choices.h"
#include "plan/job_plan.h"

namespace weft {

/// Returns each stage's memory, unless a stage does not fit or leaves its experts too little room.
std::optional<std::vector<MemoryPlan>> fitting_memory(const Job& job);

/// Returns the fastest choice that fits, changing only `open_keys`. If only the micro-batch is
/// open and none fits, it returns the smallest, so that the caller can say what a rank lacks.
Choice choose_open_keys(const Job& job, const std::set<std::string>& open_keys);

}  // namespace weft
