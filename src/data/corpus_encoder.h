// Tokenises files of any size on several threads, in bounded memory and in order.
#pragma once

#include <deque>
#include <functional>
#include <future>

#include "data/row_format.h"
#include "data/source_paths.h"
#include "io/row_reader.h"

namespace weft {

/// The number of cores that this process may use.
int available_threads();

/// Opens a file of JSON or a table.
std::unique_ptr<RowReader> open_rows(const SourceFile& file, const RowParser& parser);

/// Sinks and actions are called on the caller's thread, in the order in which they were added, from
/// within later calls. They may throw, after which the encoder can only be destroyed.
class CorpusEncoder {
 public:
  using Sink = std::function<void(const EncodedChunk&)>;

  /// 0 threads means one for each available core. Each keeps a 4 MiB word cache between calls.
  CorpusEncoder(const Tokenizer& tokenizer, int threads);
  ~CorpusEncoder();

  /// Adds what lies in a range of the file, as RowReader describes. A text file is one document.
  /// Rising ranges of one file, added one after another, read it only once.
  void add(const SourceFile& file, ByteRange range, const std::shared_ptr<const RowFormat>& format,
           const Sink& sink);
  /// Adds an action that follows the delivery of all that was added before it.
  void then(std::function<void()> action);
  /// Delivers all that was added.
  void finish();

 private:
  class TextParts;
  using Job = std::function<void(RowTools&, EncodedChunk&)>;

  struct Running {
    std::future<EncodedChunk> chunk;
    Sink sink;
    std::vector<std::function<void()>> actions;
  };

  void start(int64_t position, const Sink& sink, Job job);
  void deliver_oldest();

  size_t threads_;
  tokenizing::Encoder splitter_;
  std::deque<RowTools> tools_;
  size_t jobs_started_ = 0;

  std::filesystem::path open_path_;
  int64_t read_until_ = 0;
  int64_t reported_ = 0;  ///< The position in the open file that the chunks so far add up to.
  std::unique_ptr<TextParts> text_;
  std::unique_ptr<RowReader> rows_;
  std::deque<Running> running_;  ///< Declared last, so that its threads are joined first.
};

}  // namespace weft
