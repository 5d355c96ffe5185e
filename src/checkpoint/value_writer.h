#pragma once

#include <atomic>
#include <map>

#include "checkpoint/index.h"
#include "io/file.h"

namespace weft::checkpoint {

/// Writes one rank's values into shards that exist. It uses neither MPI nor HDF5, so any thread
/// may.
class ValueWriter {
 public:
  /// `index` has the layout and the headers' sizes. Once `cancelled` is set, write() throws.
  ValueWriter(std::filesystem::path folder, const Index& index, const std::atomic<bool>& cancelled);

  /// The segment lies in host memory.
  void write(const Segment& segment);
  /// Syncs, and returns this rank's term of each block's checksum.
  std::vector<uint32_t> finish();

 private:
  void store(Range range, const float* values);
  File& file_of(int64_t shard);
  void sync_and_close();

  std::filesystem::path folder_;
  const Index& index_;
  const std::atomic<bool>& cancelled_;
  std::map<int64_t, File> files_;
  std::vector<uint32_t> checksum_terms_;
};

}  // namespace weft::checkpoint
