#pragma once

#include <string>

#include "checkpoint/layout.h"

namespace weft::checkpoint {

/// The group that must hold an external link to each shard file, under that file's name. The
/// virtual datasets read through these links, because HDF5 2.0 reports a broken link as an error,
/// whereas it silently fills in the values of a missing file that a dataset names directly.
constexpr const char* shard_links = "shards";

/// Returns the bytes of an HDF5 file in which each tensor is a virtual dataset over the shards,
/// with the attribute `first_value`.
std::string encode_tensor_views(const StreamLayout& layout);

}  // namespace weft::checkpoint
