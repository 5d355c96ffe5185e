// Text that was given straight to data.train or data.valid, tokenised: one cache file for each.
#pragma once

#include <optional>

#include "data/cache_file.h"
#include "data/options.h"
#include "data/source_paths.h"

namespace weft {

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
  std::optional<int32_t> fallback_end_token(const SourceFile& file) const;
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
