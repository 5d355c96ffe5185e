// The one place that reads text as people save it: gzip or zstd, UTF-8 or UTF-16, a BOM, CRLF.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "base/counts.h"

namespace weft {

constexpr int64_t default_text_limit = int64_t{16} << 20;

/// The whole file as valid UTF-8, without a BOM and with \n for line ends. Refuses, naming the
/// file, one that is missing, is not text, or holds more than `max_bytes`.
std::string read_text_file(const std::filesystem::path& file,
                           int64_t max_bytes = default_text_limit);

/// The same for bytes that were read before, uncompressed. `name` is for messages.
std::string decode_text(std::string_view bytes, const std::string& name);

/// The file's bytes, decompressed and otherwise as they are.
std::string read_file_bytes(const std::filesystem::path& file, int64_t max_bytes);

/// Whether a byte-order mark is dropped, and \r\n and \r become \n.
enum class Cleaning { marks_and_line_ends, none };

/// Reads a file of any size, a piece at a time.
class TextReader {
 public:
  explicit TextReader(const std::filesystem::path& file,
                      Cleaning cleaning = Cleaning::marks_and_line_ends);
  ~TextReader();

  /// Appends some more to `out`, maybe half a character; false at the end. UTF-16 becomes UTF-8,
  /// and other bytes are not checked.
  bool read(std::string& out);
  /// The next line, without its line end and without a BOM; false at the end. Refuses one
  /// that is too long or not UTF-8. Do not mix with read().
  bool read_line(std::string& line, int64_t max_bytes);

  int64_t line_number() const;  ///< Of the last line read, from 1.
  int64_t stored_bytes_read() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace weft
