// The file that holds one tokenised text.
#pragma once

#include <optional>
#include <vector>

#include "base/hash.h"
#include "data/corpus_encoder.h"
#include "io/atomic_file.h"

namespace weft {

/// A cache file is this, then the values that RowFormat gave, then for samples each one's end.
struct CacheHeader {
  RowKind kind = RowKind::document;
  int32_t end_token = -1;  ///< What follows each document, the last too; -1 for nothing.
  int64_t token_type = 0;
  int64_t values = 0;
  int64_t rows = 0;
  int64_t highest_id = 0;
  int64_t digest = 0;  ///< Of the values.
  RowCounts counts;
};

struct CachedText {
  TokenFile values;
  CacheHeader header;
};

class CacheWriter {
 public:
  CacheWriter(const std::filesystem::path& path, const RowFormat& format, TokenType type);

  void append(const EncodedChunk& chunk);
  void publish();

 private:
  AtomicFile file_;
  TokenType type_;
  CacheHeader header_;
  Digest digest_;
  std::vector<int64_t> ends_;
};

/// Nothing if the file is missing or cut off. `name` is that of the text, for messages.
std::optional<CachedText> open_cache(const std::filesystem::path& path, const std::string& name);

/// What RowFormat gave for one row of a cache of samples, which has at most `max_length` tokens.
std::vector<int32_t> read_cached_sample(const File& file, const TokenFile& values, int64_t row,
                                        int64_t max_length);

}  // namespace weft
