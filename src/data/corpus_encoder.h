// Tokenises files of any size on several threads, in bounded memory and in order.
#pragma once

#include <deque>
#include <functional>
#include <span>

#include "data/row_format.h"
#include "data/source_paths.h"

namespace weft {

class CorpusEncoder {
 public:
  using Sink = std::function<void(const EncodedChunk&)>;

  /// 0 threads means one for each available core. Each keeps a 4 MiB word cache between calls.
  CorpusEncoder(const Tokenizer& tokenizer, int threads);

  /// A text file is one document. `sink` is called on the caller's thread, and may throw.
  void encode(std::span<const SourceFile> files, const RowFormat& format, const Sink& sink);

 private:
  class Pipeline;

  size_t threads_;
  tokenizing::Encoder splitter_;
  std::deque<tokenizing::Encoder> encoders_;
};

}  // namespace weft
