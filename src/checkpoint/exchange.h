// The ranks that own a checkpoint's values send them to the ranks that write them (see extents.h).
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "checkpoint/index.h"
#include "checkpoint/owned_values.h"
#include "checkpoint/save_group.h"

namespace weft::checkpoint {

/// The size of the buffer that exchange_and_write() needs for a stream of `total` values. It is at
/// most 12 MiB.
int64_t exchange_buffer_values(int64_t total, int ranks);

/// Collective. Writes and syncs all values of the shards in `folder`, and returns this rank's
/// checksum_term() for each block. If a rank cannot write, all stop early and that rank throws.
///
/// `buffer` is one row of host memory. `stream` copies the values that are on the device. It must
/// be null off the main thread, where all values are in host memory.
std::vector<uint32_t> exchange_and_write(const SaveGroup& group, const OwnedValues& owned,
                                         Stream* stream, const Tensor& buffer,
                                         const std::filesystem::path& folder, const Index& index);

}  // namespace weft::checkpoint
