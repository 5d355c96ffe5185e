#pragma once

#include <string>

#include "checkpoint/layout.h"

namespace weft::checkpoint {

/// The bytes of an HDF5 file in which each tensor is a virtual dataset over the shards, with the
/// attribute `first_value`. It names the shards without a folder, so HDF5 looks next to the file.
std::string encode_tensor_views(const StreamLayout& layout);

}  // namespace weft::checkpoint
