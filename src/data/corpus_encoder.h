// Tokenises files of any size on several threads, in bounded memory and in order.
#pragma once

#include <deque>
#include <functional>
#include <future>

#include "data/row_format.h"
#include "data/source_paths.h"

namespace weft {

struct EncodedChunk {
  std::vector<int32_t> values;
  std::vector<size_t> ends;  ///< Where in `values` rows or documents end.
  RowCounts counts;
  int64_t stored_bytes = 0;  ///< How much of the input this stands for.
};

/// The cores that this process may run on.
int available_threads();

class CorpusEncoder {
 public:
  using Sink = std::function<void(const EncodedChunk&)>;

  /// `sink` is called on the caller's thread. `threads` 0 is available_threads().
  CorpusEncoder(const Tokenizer& tokenizer, RowFormat format, int threads, Sink sink);

  /// A text file is one document. Its last chunks may reach the sink in a later call.
  void add(const SourceFile& file);
  void finish();

 private:
  using Job = std::function<void(tokenizing::Encoder&, EncodedChunk&)>;

  void add_text(const std::filesystem::path& path);
  void add_json_lines(const std::filesystem::path& path);
  void start(const TextReader& reader, Job job);
  void deliver_oldest();

  RowFormat format_;
  Sink sink_;
  size_t threads_;
  tokenizing::Encoder cutter_;
  std::deque<tokenizing::Encoder> encoders_;  ///< Job n uses number n % threads.
  size_t jobs_started_ = 0;
  int64_t bytes_reported_ = 0;
  std::deque<std::future<EncodedChunk>> running_;  ///< Last, so that it is joined first.
};

}  // namespace weft
