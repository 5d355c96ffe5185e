// Formats a plan as one line of JSON. Estimated times lie under keys named "estimated".
#pragma once

#include "plan/search.h"

namespace weft {

std::string plan_json(const JobPlan& plan);
/// The best layout's plan, with the ranking under "search".
std::string search_json(const SearchResult& search);

}  // namespace weft
