// The cache file that holds the tokens of one text file, or of a group of them.
#pragma once

#include <optional>
#include <vector>

#include "base/hash.h"
#include "data/corpus_encoder.h"
#include "io/atomic_file.h"

namespace weft {

/// A cache file holds this header, then the values that RowFormat produced. If its rows are
/// samples, an int64 table of the offset at which each sample ends follows.
struct CacheHeader {
  RowKind kind = RowKind::document;
  int32_t end_token = -1;  ///< The token after every document, or -1 for none.
  int64_t token_type = 0;
  int64_t values = 0;
  int64_t rows = 0;
  int64_t digest = 0;  ///< A hash of the values.
  RowCounts counts;
  int64_t ends_with_separator = 0;  ///< As in EncodedChunk.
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

/// Returns nothing if the file is missing or truncated. `name` names the text in messages.
/// `refreshes` makes it see a file that another node has only just written.
std::optional<CachedText> open_cache(const std::filesystem::path& path, const std::string& name,
                                     bool refreshes = true);

/// Writes the cache file that has the rows of all `pieces`, in bounded memory. If `between_blocks`
/// throws, no file is left.
void join_caches(std::span<const CachedText> pieces, const std::filesystem::path& path,
                 const std::function<void()>& between_blocks);

/// These take a cache of samples. The first reads only the table of offsets.
int64_t cached_sample_tokens(const File& file, const TokenFile& values, RowKind kind, int64_t row);
Sample read_cached_sample(const File& file, const TokenFile& values, RowKind kind, int64_t row);

}  // namespace weft
