// The rule of run.allow-change.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/state.h"

namespace weft {

/// One line for each difference, as "optimizer.lr: 0.001 -> 0.002". Refuses, naming them all, if
/// some differ whose deck key is not in `allowed`. A bare deck key that only one side has comes
/// from another release, and is never refused; so list unset keys too, as empty.
std::vector<std::string> permitted_changes(const ResultSettings& saved, const ResultSettings& now,
                                           const std::vector<std::string>& allowed);

}  // namespace weft
