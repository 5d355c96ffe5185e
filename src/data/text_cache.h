// Text that was given straight to data.train or data.valid, tokenised: one cache file for each.
#pragma once

#include <optional>

#include "data/options.h"
#include "data/row_format.h"
#include "data/source_paths.h"
#include "data/token_file.h"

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

class TextCache {
 public:
  /// Keeps a reference to `options`.
  explicit TextCache(const DataOptions& options) : options_(options) {}

  /// Nothing if the file has not been tokenised with these options, or its cache is cut off.
  std::optional<CachedText> find(const SourceFile& file);
  /// Returns the file that it wrote.
  std::filesystem::path build(const SourceFile& file, int threads);
  /// Loaded at the first call.
  const Tokenizer& tokenizer();

 private:
  const TokenizerFiles& tokenizer_files();
  RowFormat format_for(const SourceFile& file);
  std::string key(const SourceFile& file);
  std::filesystem::path path_for(const std::string& key, bool of_samples) const;

  const DataOptions& options_;
  std::optional<TokenizerFiles> tokenizer_files_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<int64_t> settings_digest_;
};

[[noreturn]] void refuse_without_end_token(const std::string& source);

}  // namespace weft
