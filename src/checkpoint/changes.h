// The rule of run.allow-change.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/state.h"

namespace weft {

/// Returns a line for each difference, such as "optimizer.lr: 0.001 -> 0.002". If the deck keys of
/// some differences are not in `allowed`, it refuses and names them all. It ignores a deck key that
/// only `saved` has, which comes from a later weft, so `now` must list its unset keys as empty.
std::vector<std::string> permitted_changes(const ResultSettings& saved, const ResultSettings& now,
                                           const std::vector<std::string>& allowed);

}  // namespace weft
