#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "io/file.h"

namespace weft {

/// Reads a plain, gzip or zstd file. Its first bytes say which, whatever its name.
class Decompressor {
 public:
  class Codec;

  explicit Decompressor(const std::filesystem::path& path);
  ~Decompressor();

  /// Appends the next piece, which is short only at the end. False if there was none.
  bool read(std::string& out);
  int64_t stored_bytes_read() const { return stored_bytes_read_; }

 private:
  bool refill();

  File file_;
  std::unique_ptr<Codec> codec_;
  std::string buffer_;
  std::string_view unread_;
  int64_t stored_bytes_read_ = 0;
};

}  // namespace weft
