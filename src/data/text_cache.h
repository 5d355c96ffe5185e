// The cache of tokens for text files that data.train or data.valid name directly.
#pragma once

#include <optional>

#include "data/cache_file.h"
#include "data/options.h"
#include "data/source_paths.h"

namespace weft {

/// Consecutive files of a source: one token file, or text files that share a cache file.
using FileGroup = std::span<const SourceFile>;

/// Each file is a group of its own, unless the source has so many text files that writing and
/// opening a cache file for each would cost more than tokenising them.
std::vector<FileGroup> group_files(const SourcePaths& source);
/// The group's name in messages.
std::string name_of(FileGroup files);

class TextCache {
 public:
  /// Keeps a reference to `options`.
  explicit TextCache(const DataOptions& options) : options_(options) {}

  /// Returns nothing if the files have no complete cache for these options.
  std::optional<CachedText> find(FileGroup files);
  /// Writes the cache file and returns its path. If `between_chunks` throws, no file is left.
  std::filesystem::path build(FileGroup files, const std::function<void()>& between_chunks);
  /// The first call loads the tokenizer.
  const Tokenizer& tokenizer();

 private:
  const TokenizerFiles& tokenizer_files();
  std::optional<int32_t> fallback_end_token() const;
  RowFormat format_for(FileGroup files);
  std::string key(const SourceFile& file);
  std::string key(FileGroup files);
  std::filesystem::path path_for(const std::string& key, bool of_samples) const;

  const DataOptions& options_;
  std::optional<TokenizerFiles> tokenizer_files_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<CorpusEncoder> encoder_;
  std::optional<int64_t> settings_digest_;
};

[[noreturn]] void refuse_without_end_token(const std::string& source);

}  // namespace weft
