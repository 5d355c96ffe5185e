#include <arrow/array.h>
#include <arrow/buffer.h>
#include <arrow/csv/reader.h>
#include <arrow/io/interfaces.h>

#include <algorithm>
#include <atomic>

#include "base/units.h"
#include "base/words.h"
#include "io/tables/table.h"
#include "io/text_file.h"

namespace weft::tables {
namespace {

/// Arrow needs each row to fit in a block.
constexpr int csv_block_bytes = 4 << 20;
constexpr int max_csv_columns = 4096;
/// Arrow takes a file that ends inside quotes for a whole one. A last line of this many delimiters
/// is therefore added, which Arrow reports as a row of its own only if the quotes were closed.
constexpr size_t end_line_size = 2 * max_csv_columns;

/// Returns whichever of the usual delimiters the header has most of.
char delimiter_of(std::string_view text) {
  text = without_blanks(text);
  const std::string_view header = text.substr(0, text.find('\n'));
  return std::ranges::max({',', ';', '\t'}, {},
                          [&](char letter) { return std::ranges::count(header, letter); });
}

/// Gives Arrow the file as UTF-8 without a byte-order mark, however it is stored.
class CsvText : public arrow::io::InputStream {
 public:
  explicit CsvText(const std::string& path) : reader_(path) {
    reader_.read(text_);
    delimiter_ = delimiter_of(text_);
  }

  char delimiter() const { return delimiter_; }
  /// Arrow calls Read() on a thread of its own, and an exception must not pass through that.
  void rethrow() const {
    if (has_failed_) std::rethrow_exception(error_);
  }

  arrow::Result<std::shared_ptr<arrow::Buffer>> Read(int64_t bytes) override {
    try {
      while (!ended_ && std::ssize(text_) < bytes) {
        ended_ = !reader_.read(text_);
        if (ended_) text_ += '\n' + std::string(end_line_size, delimiter_) + '\n';
      }
    } catch (const std::exception&) {
      error_ = std::current_exception();
      has_failed_ = true;
      return arrow::Status::Cancelled("");
    }
    std::string block = text_.substr(0, bytes);
    text_.erase(0, bytes);
    position_ += std::ssize(block);
    return arrow::Buffer::FromString(std::move(block));
  }
  arrow::Result<int64_t> Read(int64_t bytes, void* out) override {
    ARROW_ASSIGN_OR_RAISE(const auto block, Read(bytes));
    std::copy_n(block->data(), block->size(), static_cast<uint8_t*>(out));
    return block->size();
  }
  arrow::Result<int64_t> Tell() const override { return position_; }
  arrow::Status Close() override { return arrow::Status::OK(); }
  bool closed() const override { return false; }

 private:
  TextReader reader_;
  std::string text_;
  char delimiter_ = ',';
  bool ended_ = false;
  int64_t position_ = 0;
  std::exception_ptr error_;
  std::atomic<bool> has_failed_ = false;
};

class CsvTable {
 public:
  explicit CsvTable(const std::string& path) : path_(path), text_(std::make_shared<CsvText>(path)) {
    // The header is read as a row, so that every column can be declared a string beforehand.
    auto reading = arrow::csv::ReadOptions::Defaults();
    reading.use_threads = false;
    reading.block_size = csv_block_bytes;
    reading.autogenerate_column_names = true;
    auto converting = arrow::csv::ConvertOptions::Defaults();
    converting.check_utf8 = false;
    for (int column = 0; column < max_csv_columns; ++column) {
      converting.column_types[fmt::format("f{}", column)] = arrow::utf8();
    }
    auto parsing = arrow::csv::ParseOptions::Defaults();
    parsing.delimiter = text_->delimiter();
    parsing.newlines_in_values = true;
    parsing.invalid_row_handler = [this](const arrow::csv::InvalidRow& row) {
      const bool is_blank = row.text.find_first_not_of(",;\t ") == std::string_view::npos;
      if (is_blank && row.text.size() == end_line_size) is_whole_ = true;
      return is_blank ? arrow::csv::InvalidRowResult::Skip : arrow::csv::InvalidRowResult::Error;
    };
    reader_ = parsed(arrow::csv::StreamingReader::Make(arrow::io::default_io_context(), text_,
                                                       reading, parsing, converting));
    if (reader_->schema()->num_fields() > max_csv_columns) {
      refuse("{} is empty, or has more than {} columns.", path_, max_csv_columns);
    }
  }

  std::optional<Rows> next(int64_t /*from*/) {
    std::shared_ptr<arrow::RecordBatch> batch = parsed(reader_->Next());
    if (!batch && is_whole_) return {};
    if (!batch) refuse("{} is cut off: it ends inside a quoted cell. Copy it again.", path_);
    if (names_.empty() && batch->num_rows() > 0) {
      for (const auto& cells : batch->columns()) {
        names_.push_back(static_cast<const arrow::StringArray&>(*cells).GetString(0));
      }
      batch = batch->Slice(1);
    }
    Rows rows{{}, row_, batch->num_rows(), offset_, offset_ + csv_block_bytes};
    row_ += rows.count;
    offset_ = rows.end;
    for (int column = 0; column < std::ssize(names_); ++column) {
      rows.columns.push_back({names_[column], batch->column(column)});
    }
    return rows;
  }

 private:
  template <class T>
  T parsed(arrow::Result<T> result) const {
    if (result.ok()) return std::move(result).ValueUnsafe();
    text_->rethrow();
    refuse(
        "{} is cut off, or is not CSV with a header in its first line and rows of at most {} "
        "({:.200}). Mend it, or convert it to JSON Lines.",
        path_, format_bytes(csv_block_bytes), result.status().message());
  }

  std::string path_;
  std::shared_ptr<CsvText> text_;
  std::atomic<bool> is_whole_ = false;
  std::shared_ptr<arrow::csv::StreamingReader> reader_;
  std::vector<std::string> names_;
  int64_t row_ = 0;
  int64_t offset_ = 0;
};

}  // namespace

Table open_csv(const std::string& path, const IsWanted& /*is_wanted*/) {
  return std::bind_front(&CsvTable::next, std::make_shared<CsvTable>(path));
}

}  // namespace weft::tables
