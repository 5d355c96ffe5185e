#include "data/corpus_encoder.h"

#include <sched.h>

#include <algorithm>
#include <thread>

#include "base/units.h"
#include "io/text_file.h"
#include "io/utf8.h"

namespace weft {

/// Cuts a text file into parts that can be tokenised on their own. It follows RowReader's rules.
class CorpusEncoder::TextParts {
 public:
  struct Part {
    std::string text;
    int64_t first_line = 1;
    bool starts = false;
    bool ends = false;
  };

  TextParts(const std::filesystem::path& path, tokenizing::Encoder& splitter)
      : name_(path),
        splitter_(splitter),
        reader_(path, splitter.tokenizer().takes_any_bytes() ? Cleaning::none
                                                             : Cleaning::marks_and_line_ends) {}

  bool read(ByteRange range, Part& part) {
    while (!ended_ && position_ < range.until) {
      const bool is_in_range = position_ >= range.from;
      const size_t size = read_to_split();
      part = {text_.substr(0, size), line_, !std::exchange(has_started_, true), ended_};
      text_.erase(0, size);
      line_ += std::ranges::count(part.text, '\n');
      position_ = reader_.stored_bytes_read();
      if (is_in_range) return true;
    }
    return false;
  }

  int64_t position() const { return position_; }

 private:
  static constexpr int64_t max_unsplit_bytes = int64_t{1} << 28;

  size_t read_to_split() {
    for (size_t wanted = row_block_bytes; reader_.read(text_);) {
      if (text_.size() < wanted) continue;
      if (const size_t size = splitter_.find_split(text_); size > 0) return size;
      wanted = text_.size() + text_.size() / 2;
      if (std::ssize(text_) > max_unsplit_bytes) {
        refuse("{}:{}: more than {} of UTF-8 text without a space or line end cannot be tokenised.",
               name_, line_, format_bytes(max_unsplit_bytes));
      }
    }
    ended_ = true;
    return text_.size();
  }

  std::string name_;
  tokenizing::Encoder& splitter_;
  TextReader reader_;
  std::string text_;
  int64_t line_ = 1;
  int64_t position_ = 0;
  bool has_started_ = false;
  bool ended_ = false;
};

int available_threads() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, narrow(std::thread::hardware_concurrency()));
}

std::unique_ptr<RowReader> open_rows(const SourceFile& file, const RowParser& parser) {
  return file.kind == FileKind::table ? open_table_rows(file.path, parser.wanted())
                                      : open_json_rows(file.path);
}

CorpusEncoder::CorpusEncoder(const Tokenizer& tokenizer, int threads)
    : threads_(threads > 0 ? threads : available_threads()), splitter_(tokenizer, 1024) {}
CorpusEncoder::~CorpusEncoder() = default;

void CorpusEncoder::add(const SourceFile& file, ByteRange range,
                        const std::shared_ptr<const RowFormat>& format, const Sink& sink) {
  if (file.path != open_path_ || range.from < read_until_) {
    text_ = file.has_rows() ? nullptr : std::make_unique<TextParts>(file.path, splitter_);
    rows_ = file.has_rows() ? open_rows(file, format->parser) : nullptr;
    open_path_ = file.path;
  }
  read_until_ = range.until;
  reported_ = range.from;
  const std::string& name = file.path.native();
  for (TextParts::Part part; text_ && text_->read(range, part);) {
    start(text_->position(), sink,
          [format, name, part = std::exchange(part, {})](RowTools& tools, EncodedChunk& chunk) {
            if (!tools.encoder.tokenizer().takes_any_bytes()) {
              require_utf8(part.text, name, part.first_line);
            }
            format->append_text(part.text, part.starts, part.ends, tools.encoder, chunk);
          });
  }
  for (RowBlock block; rows_ && rows_->read(range, block);) {
    const int64_t position = block.position;
    start(position, sink,
          [format, name, block = std::exchange(block, {})](RowTools& tools, EncodedChunk& chunk) {
            block.for_each(name, [&](std::string_view row, const RowPlace& place) {
              format->append(format->parser.parse(row, place, block.has_cells), tools, chunk);
              return true;
            });
          });
  }
}

void CorpusEncoder::then(std::function<void()> action) {
  running_.empty() ? action() : running_.back().actions.push_back(std::move(action));
}

void CorpusEncoder::finish() {
  while (!running_.empty()) deliver_oldest();
}

void CorpusEncoder::start(int64_t position, const Sink& sink, Job job) {
  if (running_.size() == threads_) deliver_oldest();
  const size_t slot = jobs_started_++ % threads_;
  if (slot == tools_.size()) tools_.emplace_back(splitter_.tokenizer());
  RowTools& tools = tools_[slot];
  const int64_t bytes = position - std::exchange(reported_, position);
  const auto work = [&tools, bytes](const Job& own) {
    EncodedChunk chunk{.stored_bytes = bytes};
    own(tools, chunk);
    return chunk;
  };
  running_.push_back({std::async(std::launch::async, work, std::move(job)), sink, {}});
}

void CorpusEncoder::deliver_oldest() {
  Running oldest = std::move(running_.front());
  running_.pop_front();
  oldest.sink(oldest.chunk.get());
  for (const auto& action : oldest.actions) action();
}

}  // namespace weft
