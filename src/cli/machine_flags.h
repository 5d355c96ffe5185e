// The options of `weft plan` that describe the hardware.
#pragma once

#include "cli/command.h"
#include "plan/machine.h"

namespace weft {

std::vector<Flag> machine_flags();

/// Refuses more ranks than a plan takes.
std::optional<int> rank_count(const Arguments& arguments, const char* flag);

/// One of gpu_names().
std::string chosen_gpu(const Arguments& arguments);

/// The data sheets that the flags name, with the figures that they replace.
Machine read_machine(const Arguments& arguments, DType precision, int ranks);

}  // namespace weft
