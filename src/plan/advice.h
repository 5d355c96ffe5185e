// Points out what makes a layout slower than it need be.
#pragma once

#include "plan/job_plan.h"

namespace weft {

/// Each remark names a cause and a cure. The first function needs no dry run, and the second
/// includes its remarks.
std::vector<std::string> advice_on_mesh(const Job& job);
std::vector<std::string> advice_on(const JobPlan& plan);

}  // namespace weft
