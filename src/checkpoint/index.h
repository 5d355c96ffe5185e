// Encodes and reads index.h5. docs/checkpoints.md describes its format.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/layout.h"
#include "checkpoint/state.h"
#include "io/file.h"

namespace weft::checkpoint {

/// The size and checksum of the HDF5 header that precedes the values in each shard file.
struct ShardHeaders {
  std::vector<int64_t> bytes;
  std::vector<uint32_t> checksums;
};

struct Index {
  CheckpointState state;
  StreamLayout layout;
  ShardHeaders headers;
  std::vector<uint32_t> block_checksums;

  /// Returns the file offset of a value of the stream, in the shard that holds it.
  int64_t byte_offset(int64_t shard, int64_t value) const {
    return headers.bytes[shard] + (value - layout.shards().part(shard).first) * value_bytes;
  }
};

/// Returns the bytes of index.h5.
std::string encode_index(const Index& index);
/// Throws DamagedCheckpoint or FileError, or refuses a newer format or an unknown feature.
Index read_index(const File& index_file);

}  // namespace weft::checkpoint
