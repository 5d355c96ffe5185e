#include "data/corpus_encoder.h"

#include <sched.h>

#include <algorithm>
#include <thread>

#include "base/units.h"
#include "io/utf8.h"

namespace weft {
namespace {

using tokenizing::Encoder;

constexpr size_t job_bytes = 1 << 19;
constexpr int64_t max_uncut_bytes = int64_t{1} << 28;

}  // namespace

int available_threads() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, narrow(std::thread::hardware_concurrency()));
}

CorpusEncoder::CorpusEncoder(const Tokenizer& tokenizer, RowFormat format, int threads, Sink sink)
    : format_(std::move(format)),
      sink_(std::move(sink)),
      threads_(threads > 0 ? threads : available_threads()),
      cutter_(tokenizer, 1024) {}

void CorpusEncoder::add(const SourceFile& file) {
  bytes_reported_ = 0;
  if (file.kind == FileKind::json_lines) return add_json_lines(file.path);
  add_text(file.path);
}

void CorpusEncoder::finish() {
  while (!running_.empty()) deliver_oldest();
}

void CorpusEncoder::add_text(const std::filesystem::path& path) {
  TextReader reader(path);
  std::string text;
  int64_t line = 1;
  bool starts = true;
  const auto start_piece = [&](size_t size, bool ends) {
    std::string piece = text.substr(0, size);
    text.erase(0, size);
    const int64_t first_line = line;
    line += std::count(piece.begin(), piece.end(), '\n');
    start(reader, [this, path, piece = std::move(piece), first_line, ends,
                   starts = std::exchange(starts, false)](Encoder& encoder, EncodedChunk& chunk) {
      if (!encoder.tokenizer().takes_any_bytes()) require_utf8(piece, path, first_line);
      format_.append_text(piece, starts, ends, encoder, chunk.values);
      if (ends) chunk.ends.push_back(chunk.values.size());
    });
  };

  for (size_t wanted = job_bytes; reader.read(text);) {
    if (text.size() < wanted) continue;
    if (const size_t cut = cutter_.find_cut(text); cut > 0) start_piece(cut, false);
    wanted = std::max(job_bytes, text.size() + text.size() / 2);
    if (std::ssize(text) > max_uncut_bytes) {
      refuse("{}:{}: more than {} of UTF-8 text without a space or line end cannot be tokenised.",
             path.string(), line, format_bytes(max_uncut_bytes));
    }
  }
  start_piece(text.size(), true);
}

void CorpusEncoder::add_json_lines(const std::filesystem::path& path) {
  TextReader reader(path);
  std::string line;
  for (bool more = true; more;) {
    const int64_t first_line = reader.line_number() + 1;
    std::string lines;
    while (lines.size() < job_bytes && (more = reader.read_line(line, max_row_bytes))) {
      lines.append(line).push_back('\n');
    }
    start(reader, [this, name = path.string(), lines = std::move(lines), first_line](
                      Encoder& encoder, EncodedChunk& chunk) {
      std::string_view rest = lines;
      for (int64_t number = first_line; !rest.empty(); ++number) {
        const std::string_view row = rest.substr(0, rest.find('\n'));
        rest.remove_prefix(row.size() + 1);
        if (!holds_row(row)) continue;
        format_.append(parse_row(row, name, number), encoder, chunk.values, chunk.counts);
        chunk.ends.push_back(chunk.values.size());
      }
    });
  }
}

void CorpusEncoder::start(const TextReader& reader, Job job) {
  if (running_.size() == threads_) deliver_oldest();
  if (encoders_.size() < threads_) encoders_.emplace_back(cutter_.tokenizer());
  Encoder& encoder = encoders_[jobs_started_++ % threads_];
  const int64_t bytes = reader.stored_bytes_read() - bytes_reported_;
  bytes_reported_ += bytes;
  running_.push_back(std::async(std::launch::async, [job = std::move(job), &encoder, bytes] {
    EncodedChunk chunk{.stored_bytes = bytes};
    job(encoder, chunk);
    return chunk;
  }));
}

void CorpusEncoder::deliver_oldest() {
  const EncodedChunk chunk = running_.front().get();
  running_.pop_front();
  sink_(chunk);
}

}  // namespace weft
