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
  /// Looks at the first row to tell how the files are tokenised.
  RowFormat format_for(FileGroup files);
  std::filesystem::path path_for(FileGroup files, const RowFormat& format);
  /// The first call loads the tokenizer.
  const Tokenizer& tokenizer();

 private:
  const TokenizerFiles& tokenizer_files();
  std::optional<int32_t> fallback_end_token() const;
  const ChatSettings& chat_settings();
  std::string key(const SourceFile& file);
  std::string key(FileGroup files);
  std::filesystem::path path_for(const std::string& key, bool of_samples, bool of_chats);

  const DataOptions& options_;
  std::optional<TokenizerFiles> tokenizer_files_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatSettings> chat_settings_;
  std::optional<int64_t> settings_digest_;
};

/// Refuses a file without text, which may still have a size: it may be compressed, or hold only a
/// byte-order mark or empty rows. Returns its first row, if it is a file of rows.
std::optional<Row> require_content(const SourceFile& file, const RowParser& parser);

[[noreturn]] void refuse_uncached(const std::string& name, const DataOptions& options);
[[noreturn]] void refuse_without_end_token(const std::string& source);

}  // namespace weft
