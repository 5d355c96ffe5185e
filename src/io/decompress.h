#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "io/file.h"

namespace weft {

/// The bytes [from, until) of a stored file. The default is all of it.
struct ByteRange {
  int64_t from = 0;
  int64_t until = INT64_MAX;

  bool operator==(const ByteRange&) const = default;
};

/// Reads a plain, gzip or zstd file. Its first bytes say which, whatever its name.
class Decompressor {
 public:
  /// One call of zlib or zstd, which shortens both ranges by what it used. It returns whether a
  /// frame has ended, with its checksum verified.
  using Codec = std::function<bool(std::string_view& in, std::span<char>& out)>;

  explicit Decompressor(const std::filesystem::path& path);
  /// Reads a part of a file that is_plain_file().
  Decompressor(const std::filesystem::path& path, ByteRange range);

  /// Returns the next block, which is valid until the next call, or an empty one at the end.
  std::string_view read();
  int64_t stored_bytes_read() const { return stored_bytes_read_; }
  /// Whether it is neither compressed nor a pipe.
  bool is_plain_file() const { return !codec_ && S_ISREG(file_.status().st_mode); }

 private:
  bool refill();

  File file_;
  Codec codec_;
  bool between_frames_ = false;
  std::string stored_;
  std::string_view unread_;
  std::string block_;
  int64_t stored_bytes_read_ = 0;
  std::optional<ByteRange> unread_range_;
};

}  // namespace weft
