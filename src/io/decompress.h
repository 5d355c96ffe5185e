#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "io/file.h"

namespace weft {

/// Reads a plain, gzip or zstd file. Its first bytes say which, whatever its name.
class Decompressor {
 public:
  /// One call of zlib or zstd, which shortens both ranges by what it used. It returns whether a
  /// frame has ended, with its checksum verified.
  using Codec = std::function<bool(std::string_view& in, std::span<char>& out)>;

  explicit Decompressor(const std::filesystem::path& path);

  /// Returns the next block, which is valid until the next call, or an empty one at the end.
  std::string_view read();
  int64_t stored_bytes_read() const { return stored_bytes_read_; }

 private:
  bool refill();

  File file_;
  Codec codec_;
  bool between_frames_ = false;
  std::string stored_;
  std::string_view unread_;
  std::string block_;
  int64_t stored_bytes_read_ = 0;
};

}  // namespace weft
