// Where a parameter's first values come from. A rank makes or reads only what it holds.
#pragma once

#include <string>

#include "memory/chunk.h"

namespace weft {

/// A fresh model: each element is a function of the seed, its tensor's name and its place there.
SegmentFiller random_filler(Stream& stream, uint64_t seed, const std::vector<TensorSpec>& tensors);

/// Reads `prefix` + each tensor's name, a bounded block at a time.
SegmentFiller source_filler(Stream& stream, TensorSource& source, std::string prefix = {});

}  // namespace weft
