// The sources of a parameter's initial values. A rank draws or reads only the part that it holds.
#pragma once

#include <string>

#include "memory/chunk.h"

namespace weft {

/// Initialises a new model. Each element is a function of the seed, its tensor's name and its
/// index.
SegmentFiller random_filler(Stream& stream, uint64_t seed, const std::vector<TensorSpec>& tensors);

/// Reads each tensor under its name with `prefix` in front, in blocks of bounded size.
SegmentFiller source_filler(Stream& stream, TensorSource& source, std::string prefix = {});

}  // namespace weft
