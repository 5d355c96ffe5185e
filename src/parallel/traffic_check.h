#pragma once

#include <optional>
#include <span>
#include <string>

#include "parallel/counting_network.h"

namespace weft {

/// Simulates all ranks' traffic, indexed by world rank, under the strictest rules that a network
/// may apply: a rank makes one call at a time whatever the stream, and nothing is buffered.
/// Describes the first mismatch or deadlock, or returns nothing if all ranks finish.
std::optional<std::string> find_traffic_fault(std::span<const Traffic> ranks);

}  // namespace weft
