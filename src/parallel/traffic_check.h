#pragma once

#include <span>

#include "parallel/counting_network.h"

namespace weft {

/// Simulates all ranks' traffic, indexed by world rank, under the strictest rules that a network
/// may apply: a rank makes one call at a time whatever the stream, and nothing is buffered. Throws
/// at the first mismatch or deadlock, and describes it.
void check_traffic(std::span<const Traffic> ranks);

}  // namespace weft
