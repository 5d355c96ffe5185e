#include <parquet/arrow/reader.h>
#include <parquet/file_reader.h>

#include "io/file.h"
#include "io/tables/table.h"

namespace weft::tables {
namespace {

class ParquetTable {
 public:
  ParquetTable(const std::string& path, const IsWanted& is_wanted) : bytes_(File(path).size()) {
    // By default, Arrow reads all of a row group at once, and a file may have only one.
    parquet::ReaderProperties stored;
    stored.enable_buffered_stream();
    stored.set_buffer_size(1 << 20);
    stored.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties decoded(/*use_threads=*/false);
    decoded.set_pre_buffer(false);
    decoded.set_batch_size(slice_rows);
    decoded.set_arrow_extensions_enabled(true);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.OpenFile(path, /*memory_map=*/false, stored));
    file_ = checked(builder.properties(decoded)->Build());
    metadata_ = file_->parquet_reader()->metadata();

    const parquet::SchemaDescriptor& schema = *metadata_->schema();
    for (int leaf = 0; leaf < schema.num_columns(); ++leaf) {
      if (is_wanted(schema.GetColumnRoot(leaf)->name())) leaves_.push_back(leaf);
    }
    for (int field = 0; field < schema.group_node()->field_count(); ++field) {
      const std::string& name = schema.group_node()->field(field)->name();
      if (!is_wanted(name)) unwanted_.push_back({name, nullptr});
    }
  }

  std::optional<Rows> next(int64_t from) {
    while (row_ == group_end_ || offset_of(group_end_) < from) {
      row_ = group_end_;
      batches_.reset();
      if (++group_ >= metadata_->num_row_groups()) return {};
      group_end_ += metadata_->RowGroup(group_)->num_rows();
    }
    if (!batches_) batches_ = checked(file_->GetRecordBatchReader({group_}, leaves_));
    const std::shared_ptr<arrow::RecordBatch> batch = checked(batches_->Next());
    if (!batch || batch->num_rows() > group_end_ - row_) {
      throw std::runtime_error("a row group does not have the rows that the footer lists");
    }
    check(batch->Validate());
    Rows rows{unwanted_, row_, batch->num_rows(), offset_of(row_)};
    row_ += rows.count;
    rows.end = offset_of(row_);
    for (int column = 0; column < batch->num_columns(); ++column) {
      rows.columns.push_back({batch->column_name(column), batch->column(column)});
    }
    return rows;
  }

 private:
  int64_t offset_of(int64_t row) const {
    return offset_of_part(row, metadata_->num_rows(), 0, bytes_);
  }

  int64_t bytes_;
  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::shared_ptr<parquet::FileMetaData> metadata_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  std::vector<int> leaves_;
  std::vector<Column> unwanted_;
  int group_ = -1;
  int64_t row_ = 0;
  int64_t group_end_ = 0;
};

}  // namespace

Table open_parquet(const std::string& path, const IsWanted& is_wanted) {
  return std::bind_front(&ParquetTable::next, std::make_shared<ParquetTable>(path, is_wanted));
}

}  // namespace weft::tables
