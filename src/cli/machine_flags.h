// The options of `weft plan` that describe the hardware.
#pragma once

#include "cli/command.h"
#include "plan/machine.h"

namespace weft {

std::vector<Flag> machine_flags();

/// Reads a flag that counts ranks, and refuses more than a plan can simulate.
std::optional<int> rank_count(const Arguments& arguments, const char* flag);

/// Returns one of gpu_names().
std::string chosen_gpu(const Arguments& arguments);

/// Returns the machine of the chosen data sheets, with any figures that other flags override.
Machine read_machine(const Arguments& arguments, DType precision, int ranks);

}  // namespace weft
