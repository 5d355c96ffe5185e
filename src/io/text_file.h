// All text is read through here, so every input may be compressed with gzip or zstd, be UTF-8 or
// UTF-16, and have a byte-order mark (BOM) and CRLF line ends.
#pragma once

#include <charconv>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "io/decompress.h"

namespace weft {

constexpr int64_t default_text_limit = int64_t{16} << 20;

/// The whole file as valid UTF-8, without a BOM and with \n for line ends. Refuses, naming the
/// file, one that is missing, is not text, or holds more than `max_bytes`.
std::string read_text_file(const std::filesystem::path& file,
                           int64_t max_bytes = default_text_limit);

/// Like read_text_file(), for uncompressed bytes that are in memory. `name` is for messages.
std::string decode_text(std::string_view bytes, const std::string& name);

/// The file's bytes, decompressed and otherwise as they are.
std::string read_file_bytes(const std::filesystem::path& file, int64_t max_bytes);

/// Returns the number that all of `text` spells, if it fits the type. No blank or "+" is allowed.
template <class Number>
std::optional<Number> as_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

/// Whether a byte-order mark is dropped, and \r\n and \r become \n.
enum class Cleaning { marks_and_line_ends, none };

class TextDecoder;

/// Reads a file of any size, one block at a time.
class TextReader {
 public:
  explicit TextReader(const std::filesystem::path& file,
                      Cleaning cleaning = Cleaning::marks_and_line_ends);
  /// Reads a part of a file that is_plain_file().
  TextReader(const std::filesystem::path& file, ByteRange range);
  ~TextReader();

  /// Appends the next block to `out`, and returns false at the end. A block may end inside a
  /// character. UTF-16 is converted to UTF-8, and other bytes are not validated.
  bool read(std::string& out);

  /// Whether offsets in the file are offsets in UTF-8 text. Ask after the first read().
  bool is_plain_file() const;
  int64_t stored_bytes_read() const { return stored_.stored_bytes_read(); }

 private:
  Decompressor stored_;
  std::unique_ptr<TextDecoder> decoder_;
};

}  // namespace weft
