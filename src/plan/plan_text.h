// Formats a plan for people to read.
#pragma once

#include "plan/search.h"

namespace weft {

std::string plan_text(const JobPlan& plan);
/// The best layout's plan, the ranking, and last the overrides.
std::string search_text(const SearchResult& search);

}  // namespace weft
