// The lines that a run prints before its steps.
#pragma once

#include <string>

#include "engine/memory_plan.h"
#include "train/setup.h"

namespace weft {

/// `weft plan` prints these descriptions as well.
std::string describe_mesh(const EngineOptions& options);
std::string describe_zero(const EngineOptions& options);
std::string describe_batch(const EngineOptions& options);

/// Collective. Prints the model, the layout, and the memory of the rank that needs the most.
void print_summary(World& world, const OpenModel& model, const Engine& engine,
                   const MemoryPlan& plan);

/// Prints the values that the planner gave to the keys that the deck left open.
void print_choice(const World& world, const Settings& settings);

std::string describe_source(const SourceSummary& source);

}  // namespace weft
