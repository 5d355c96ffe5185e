#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "checkpoint/index.h"
#include "io/file.h"

namespace weft::checkpoint {

/// Writes ranges of the stream into existing shard files. It uses neither MPI nor HDF5.
class ValueWriter {
 public:
  /// `index` supplies the layout and the sizes of the headers, and must outlive this object.
  ValueWriter(std::filesystem::path folder, const Index& index);

  void write(Range range, const float* values);
  /// Syncs the files, and returns each block's checksum_term() for the ranges that were written.
  std::vector<uint32_t> finish();

 private:
  void add_checksum_terms(Range range, const float* values);
  File& file_of(int64_t shard);

  std::filesystem::path folder_;
  const Index& index_;
  std::optional<File> file_;
  std::vector<uint32_t> checksum_terms_;
};

}  // namespace weft::checkpoint
