// The part of weft-tables that each container implements.
#pragma once

#include <arrow/record_batch.h>
#include <arrow/result.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/counts.h"

namespace weft::tables {

/// The most rows that are decoded or converted at a time.
constexpr int64_t slice_rows = 256;

struct Column {
  std::string name;
  std::shared_ptr<arrow::Array> values;  ///< It is null for a column that is not wanted.
};

/// Consecutive rows, which lie in about the bytes [begin, end) of the file.
struct Rows {
  std::vector<Column> columns;
  int64_t first = 0;
  int64_t count = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

/// Returns the next rows, or nothing at the end. It may pass over rows that end before `from`.
using Table = std::function<std::optional<Rows>(int64_t from)>;
using IsWanted = std::function<bool(const std::string& column)>;

Table open_parquet(const std::string& path, const IsWanted& is_wanted);
/// Reads both of Arrow's IPC formats, the file and the stream.
Table open_arrow(const std::string& path, const IsWanted& is_wanted);
/// Every column gets its values, as strings.
Table open_csv(const std::string& path, const IsWanted& is_wanted);

/// Returns the offset at which the nth of `parts` equal parts of [begin, end) starts.
inline int64_t offset_of_part(int64_t n, int64_t parts, int64_t begin, int64_t end) {
  const double fraction = static_cast<double>(n) / static_cast<double>(std::max<int64_t>(parts, 1));
  return begin + static_cast<int64_t>(fraction * static_cast<double>(end - begin));
}

/// main() adds the file's name to the exception.
inline void check(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <class T>
T checked(arrow::Result<T> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

}  // namespace weft::tables
