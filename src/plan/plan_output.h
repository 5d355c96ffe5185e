// Formats a plan for people to read, or as one line of JSON with the estimates under "estimated".
#pragma once

#include "plan/search.h"

namespace weft {

/// The first lines of a plan or a rehearsal: the model, the machine, the layout and the batch.
std::string describe_job(const Job& job);

std::string plan_text(const JobPlan& plan);
std::string plan_json(const JobPlan& plan);

/// The best layout's plan, the ranking, and last the overrides.
std::string search_text(const SearchResult& search);
/// The best layout's plan, with the ranking under "search".
std::string search_json(const SearchResult& search);

}  // namespace weft
