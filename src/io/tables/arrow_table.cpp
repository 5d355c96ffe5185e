#include <arrow/array.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>

#include "io/file.h"
#include "io/tables/table.h"

namespace weft::tables {
namespace {

/// The format has no checksums, so every offset is checked before it is followed.
Rows rows_of(const arrow::RecordBatch& batch, const IsWanted& is_wanted, int64_t& next_row,
             int64_t begin, int64_t end) {
  check(batch.Validate());
  Rows rows{{}, next_row, batch.num_rows(), begin, end};
  next_row += rows.count;
  for (int column = 0; column < batch.num_columns(); ++column) {
    Column& added = rows.columns.emplace_back(Column{batch.column_name(column), nullptr});
    if (!is_wanted(added.name)) continue;
    added.values = batch.column(column);
    check(added.values->ValidateFull());
  }
  return rows;
}

/// A stream that is cut between two batches would otherwise pass for a whole one.
void require_end_marker(const File& file) {
  constexpr uint64_t end_marker = 0xFFFFFFFF;
  if (file.size() >= 8 && file.read_at<uint64_t>(file.size() - 8) == end_marker) return;
  throw std::runtime_error("it does not end as an Arrow stream does");
}

}  // namespace

Table open_arrow(const std::string& path, const IsWanted& is_wanted) {
  const File file(path);
  const std::shared_ptr<arrow::io::RandomAccessFile> input =
      checked(arrow::io::ReadableFile::Open(path));
  auto options = arrow::ipc::IpcReadOptions::Defaults();
  options.use_threads = false;
  if (file.read_up_to(6) == "ARROW1") {
    const auto reader = checked(arrow::ipc::RecordBatchFileReader::Open(input, options));
    return [=, bytes = file.size(), index = 0,
            row = int64_t{0}](int64_t) mutable -> std::optional<Rows> {
      const int batches = reader->num_record_batches();
      if (index == batches) return {};
      const auto batch = checked(reader->ReadRecordBatch(index++));
      return rows_of(*batch, is_wanted, row, offset_of_part(index - 1, batches, 0, bytes),
                     offset_of_part(index, batches, 0, bytes));
    };
  }
  require_end_marker(file);
  const auto reader = checked(arrow::ipc::RecordBatchStreamReader::Open(input, options));
  return [=, bytes = file.size(), row = int64_t{0}](int64_t) mutable -> std::optional<Rows> {
    const int64_t begin = checked(input->Tell());
    const auto batch = checked(reader->Next());
    const int64_t end = checked(input->Tell());
    if (batch) return rows_of(*batch, is_wanted, row, begin, end);
    if (end < bytes) throw std::runtime_error("it goes on after the end of its stream");
    return {};
  };
}

}  // namespace weft::tables
