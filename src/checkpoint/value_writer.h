#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <vector>

#include "checkpoint/index.h"
#include "io/file.h"

namespace weft::checkpoint {

/// Writes ranges of the stream into shards that exist. It uses neither MPI nor HDF5.
class ValueWriter {
 public:
  /// `index` has the layout and the sizes of the headers, and must outlive this.
  ValueWriter(std::filesystem::path folder, const Index& index);

  void write(Range range, const float* values);
  /// Syncs, and returns the term that these ranges add to each block's checksum.
  std::vector<uint32_t> finish();

 private:
  void add_checksum_terms(Range range, const float* values);
  File& file_of(int64_t shard);
  void sync_and_close();

  std::filesystem::path folder_;
  const Index& index_;
  std::map<int64_t, File> files_;
  std::vector<uint32_t> checksum_terms_;
};

}  // namespace weft::checkpoint
