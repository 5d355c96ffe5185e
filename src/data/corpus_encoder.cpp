#include "data/corpus_encoder.h"

#include <sched.h>

#include <algorithm>
#include <future>
#include <thread>

#include "base/units.h"
#include "base/words.h"
#include "io/utf8.h"

namespace weft {
namespace {

using tokenizing::Encoder;

constexpr size_t job_bytes = 1 << 19;
constexpr int64_t max_unsplit_bytes = int64_t{1} << 28;

int available_threads() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, narrow(std::thread::hardware_concurrency()));
}

}  // namespace

/// The state of one encode() call. It reads on the caller's thread, tokenises in parallel jobs, and
/// delivers their results in order.
class CorpusEncoder::Pipeline {
 public:
  Pipeline(CorpusEncoder& owner, const RowFormat& format, const Sink& sink)
      : owner_(owner), format_(format), sink_(sink) {}

  void run(std::span<const SourceFile> files) {
    for (const SourceFile& file : files) {
      bytes_reported_ = 0;
      file.kind == FileKind::json_lines ? add_json_lines(file.path) : add_text(file.path);
    }
    while (!running_.empty()) deliver_oldest();
  }

 private:
  using Job = std::function<void(Encoder&, EncodedChunk&)>;

  void add_text(const std::filesystem::path& path);
  void add_json_lines(const std::filesystem::path& path);
  void start(const TextReader& reader, Job job);
  void deliver_oldest();

  CorpusEncoder& owner_;
  const RowFormat& format_;
  const Sink& sink_;
  size_t jobs_started_ = 0;
  int64_t bytes_reported_ = 0;
  std::deque<std::future<EncodedChunk>> running_;
};

CorpusEncoder::CorpusEncoder(const Tokenizer& tokenizer, int threads)
    : threads_(threads > 0 ? threads : available_threads()), splitter_(tokenizer, 1024) {}

void CorpusEncoder::encode(std::span<const SourceFile> files, const RowFormat& format,
                           const Sink& sink) {
  Pipeline(*this, format, sink).run(files);
}

void CorpusEncoder::Pipeline::add_text(const std::filesystem::path& path) {
  const bool is_raw = owner_.splitter_.tokenizer().takes_any_bytes();
  TextReader reader(path, is_raw ? Cleaning::none : Cleaning::marks_and_line_ends);
  std::string text;
  int64_t line = 1;
  bool starts = true;
  const auto start_part = [&](size_t size, bool ends) {
    std::string part = text.substr(0, size);
    text.erase(0, size);
    const int64_t first_line = line;
    line += std::count(part.begin(), part.end(), '\n');
    start(reader, [this, path, part = std::move(part), first_line, ends,
                   starts = std::exchange(starts, false)](Encoder& encoder, EncodedChunk& chunk) {
      if (!encoder.tokenizer().takes_any_bytes()) require_utf8(part, path, first_line);
      format_.append_text(part, starts, ends, encoder, chunk);
    });
  };

  for (size_t wanted = job_bytes; reader.read(text);) {
    if (text.size() < wanted) continue;
    if (const size_t size = owner_.splitter_.find_split(text); size > 0) start_part(size, false);
    wanted = std::max(job_bytes, text.size() + text.size() / 2);
    if (std::ssize(text) > max_unsplit_bytes) {
      refuse("{}:{}: more than {} of UTF-8 text without a space or line end cannot be tokenised.",
             path.string(), line, format_bytes(max_unsplit_bytes));
    }
  }
  start_part(text.size(), true);
}

void CorpusEncoder::Pipeline::add_json_lines(const std::filesystem::path& path) {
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
        if (without_blanks(row).empty()) continue;
        format_.append(parse_row(row, name, number), encoder, chunk);
      }
    });
  }
}

void CorpusEncoder::Pipeline::start(const TextReader& reader, Job job) {
  if (running_.size() == owner_.threads_) deliver_oldest();
  const size_t slot = jobs_started_++ % owner_.threads_;
  if (slot == owner_.encoders_.size()) owner_.encoders_.emplace_back(owner_.splitter_.tokenizer());
  Encoder& encoder = owner_.encoders_[slot];
  const int64_t bytes = reader.stored_bytes_read() - bytes_reported_;
  bytes_reported_ += bytes;
  running_.push_back(std::async(std::launch::async, [job = std::move(job), &encoder, bytes] {
    EncodedChunk chunk{.stored_bytes = bytes};
    job(encoder, chunk);
    return chunk;
  }));
}

void CorpusEncoder::Pipeline::deliver_oldest() {
  const EncodedChunk chunk = running_.front().get();
  running_.pop_front();
  sink_(chunk);
}

}  // namespace weft
