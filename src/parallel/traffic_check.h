#pragma once

#include <span>

#include "parallel/counting_network.h"

namespace weft {

/// Simulates all ranks' traffic, indexed by world rank, under the strictest rules that a network
/// may apply: a rank makes one call at a time whatever the stream, and nothing is buffered. Throws
/// at the first mismatch or deadlock, and describes it.
///
/// Traffic that passes cannot deadlock on concurrent communicators either. The simulation finds one
/// order of all the job's collectives and messages that agrees with the order in which each rank
/// issues them. Take the earliest one that a real run has not finished. Its members have finished
/// all that they issued before it, and a stream or a host waits only for work that was issued
/// earlier, so every member starts it. Later calls may be running beside it, but `most_channels`
/// leaves it room on the GPU. It therefore finishes, and so does each one after it.
void check_traffic(std::span<const Traffic> ranks);

}  // namespace weft
