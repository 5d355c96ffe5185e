// index.h5, as docs/checkpoints.md describes it.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/layout.h"
#include "checkpoint/state.h"
#include "io/file.h"

namespace weft::checkpoint {

/// What comes before the values in each shard file.
struct ShardHeaders {
  std::vector<int64_t> bytes;
  std::vector<uint32_t> checksums;
};

struct Index {
  CheckpointState state;
  StreamLayout layout;
  ShardHeaders headers;
  std::vector<uint32_t> block_checksums;

  /// Where a value of the stream lies in the file of the shard that holds it.
  int64_t byte_offset(int64_t shard, int64_t value) const {
    return headers.bytes[shard] + (value - layout.shards().part(shard).first) * value_bytes;
  }
};

/// The bytes of the file.
std::string encode_index(const Index& index);
/// Throws DamagedCheckpoint or FileError, or refuses a newer format or an unknown feature.
Index read_index(const File& index_file);

}  // namespace weft::checkpoint
