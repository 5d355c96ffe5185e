// Reads the rows of a file of any container as JSON objects, in bounded memory.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "io/decompress.h"
#include "io/json_rows.h"

namespace weft {

/// A block has about this many bytes, unless one row has more.
constexpr size_t row_block_bytes = 1 << 19;

struct RowBlock {
  std::string lines;  ///< One row on each line. A line may be blank.
  RowPlace first;     ///< The place of the first line, without its file.
  /// Each line's number in the file. If it is empty, the lines follow `first` one by one.
  std::vector<int64_t> numbers;
  bool has_cells = false;  ///< Whether the strings are cells of a CSV file.
  int64_t position = 0;    ///< About how many bytes of the file have been read.

  /// Calls visit(row, place) for each line that is not blank, until that returns false.
  void for_each(std::string_view file,
                const std::function<bool(std::string_view, const RowPlace&)>& visit) const;
};

/// Each row has a position, which is near its offset in the stored file and does not depend on how
/// the file is read. Ranges that tile [0, INT64_MAX) therefore give each row once, in order.
class RowReader {
 public:
  virtual ~RowReader() = default;

  /// Reads the next rows of `range`, and returns false when there are no more. Each range must be
  /// read to its end, and lie after the one before it.
  virtual bool read(ByteRange range, RowBlock& block) = 0;
};

/// Reads JSON Lines, or one JSON array if the text starts with a bracket. The file may be a pipe.
std::unique_ptr<RowReader> open_json_rows(const std::filesystem::path& file);

/// Reads Parquet, Arrow or CSV, by the file's extension. Only the columns whose folded names are
/// `wanted` get their values.
std::unique_ptr<RowReader> open_table_rows(const std::filesystem::path& file,
                                           const std::vector<std::string>& wanted);

}  // namespace weft
