#include "io/row_reader.h"

#include <algorithm>

#include "base/units.h"
#include "base/words.h"
#include "io/json_array.h"
#include "io/text_file.h"

namespace weft {
namespace {

/// Returns the offset of the first line that starts at or after `offset`, or the file's size.
int64_t next_line_start(const File& file, int64_t offset) {
  if (offset == 0) return 0;
  std::string bytes;
  for (int64_t at = offset - 1; at < file.size(); at += std::ssize(bytes)) {
    bytes.resize(std::min<int64_t>(file.size() - at, 1 << 16));
    file.read_at(at, bytes.data(), std::ssize(bytes));
    const size_t end = bytes.find('\n');
    if (end != std::string::npos) return at + static_cast<int64_t>(end) + 1;
  }
  return file.size();
}

class JsonRowReader : public RowReader {
 public:
  explicit JsonRowReader(const std::filesystem::path& file)
      : name_(file), reader_(std::make_unique<TextReader>(file)) {
    while (without_blanks(text_).empty() && std::ssize(text_) <= max_row_bytes &&
           reader_->read(text_)) {
    }
    if (without_blanks(text_).starts_with('[')) array_.emplace(name_);
    can_seek_ = !array_ && reader_->is_plain_file();
  }

  bool read(ByteRange range, RowBlock& block) override {
    if (can_seek_ && range != range_) seek(range);
    // A file that cannot seek is read past the blocks of other ranges.
    while (!ended_ && (can_seek_ || position_ < range.until)) {
      const bool is_in_range = can_seek_ || position_ >= range.from;
      block = {.first = {.file = {}, .number = line_, .skipped_bytes = skipped_bytes_}};
      array_ ? read_elements(block) : read_lines(block);
      block.position = position_ = reader_->stored_bytes_read();
      if (is_in_range) return true;
    }
    return false;
  }

 private:
  void seek(ByteRange range) {
    const File file(name_);
    range_ = range;
    skipped_bytes_ = next_line_start(file, range.from);
    reader_ = std::make_unique<TextReader>(
        name_, ByteRange{skipped_bytes_, next_line_start(file, range.until)});
    text_.clear();
    line_ = 1;
    ended_ = false;
  }

  void read_lines(RowBlock& block) {
    size_t whole = text_.rfind('\n') + 1;
    while (whole < row_block_bytes && !ended_) {
      const size_t searched = text_.size();
      ended_ = !reader_->read(text_);
      const size_t end = std::string_view(text_).substr(searched).rfind('\n');
      if (end != std::string_view::npos) whole = searched + end + 1;
      if (static_cast<int64_t>(text_.size() - whole) <= max_row_bytes) continue;
      const RowPlace place{name_, line_ + std::ranges::count(text_, '\n'), false, skipped_bytes_};
      refuse("{}: the line is longer than the limit of {}. Split it.", place.text(),
             format_bytes(max_row_bytes));
    }
    block.lines = std::exchange(text_, ended_ ? "" : text_.substr(whole));
    if (!ended_) block.lines.resize(whole);
    line_ += std::ranges::count(block.lines, '\n');
  }

  void read_elements(RowBlock& block) {
    while (block.lines.size() < row_block_bytes && !ended_) {
      ended_ = !reader_->read(text_);
      array_->split(text_, block);
      text_.clear();
    }
    if (ended_) array_->finish();
  }

  std::string name_;
  std::unique_ptr<TextReader> reader_;
  std::optional<JsonArraySplitter> array_;
  bool can_seek_ = false;
  bool ended_ = false;
  ByteRange range_;
  std::string text_;  ///< What has been read and not yet returned.
  int64_t position_ = 0;
  int64_t line_ = 1;
  int64_t skipped_bytes_ = 0;
};

}  // namespace

void RowBlock::for_each(std::string_view file,
                        const std::function<bool(std::string_view, const RowPlace&)>& visit) const {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  RowPlace place = first;
  place.file = file;
  std::string_view rest = lines;
  for (int64_t index = 0; !rest.empty(); ++index) {
    std::string_view row = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(row.size() + 1, rest.size()));
    // Files joined with cat have a mark wherever one of them began.
    while (row.starts_with(byte_order_mark)) row.remove_prefix(byte_order_mark.size());
    place.number = numbers.empty() ? first.number + index : numbers[index];
    if (!without_blanks(row).empty() && !visit(row, place)) return;
  }
}

std::unique_ptr<RowReader> open_json_rows(const std::filesystem::path& file) {
  return std::make_unique<JsonRowReader>(file);
}

}  // namespace weft
