#include "data/text_cache.h"

#include "base/words.h"
#include "data/corpus_encoder.h"
#include "io/hash.h"

namespace weft {

namespace fs = std::filesystem;

namespace {

/// Raise this whenever a change would turn the same text into a different cache file.
constexpr int64_t cache_version = 2;

/// A file can be empty although it has a size: it may be compressed, or hold only a byte-order
/// mark or empty rows.
void require_content(const SourceFile& file) {
  if (file.kind == FileKind::json_lines) {
    TextReader reader(file.path);
    for (std::string line; reader.read_line(line, max_row_bytes);) {
      if (without_blanks(line).empty()) continue;
      const JsonRow row = parse_row(line, file.path, reader.line_number());
      if (!row.first.empty() || !row.second.value_or("").empty()) return;
    }
    refuse("{} has no rows with text. Remove it, or name only the other files.",
           file.path.string());
  }
  std::string start;
  TextReader(file.path, Cleaning::none).read(start);
  if (start.empty() || start == "\uFEFF") {
    refuse("{} is empty. Remove it, or name only the other files.", file.path.string());
  }
}

}  // namespace

TokenizerFiles tokenizer_in_effect(const DataOptions& options) {
  if (options.tokenizer.empty()) return options.model_tokenizer;
  return options.saved_tokenizer ? *options.saved_tokenizer
                                 : read_tokenizer_files(options.tokenizer);
}

void refuse_without_end_token(const std::string& source) {
  refuse("{} needs an end token, and the tokenizer's files name none. Set data.eos.", source);
}

std::vector<FileGroup> group_files(const SourcePaths& source) {
  // Groups go by count and not by size, so that compressing a file keeps the source's fingerprint.
  constexpr int64_t most_groups = 128;
  const int64_t most_files = divide_up(std::ssize(source.files), most_groups);
  std::vector<FileGroup> groups;
  for (FileGroup rest = source.files; !rest.empty(); rest = rest.subspan(groups.back().size())) {
    const int64_t limit = rest[0].is_text() ? std::min(most_files, std::ssize(rest)) : 1;
    int64_t count = 1;
    while (count < limit && rest[count].kind == rest[0].kind) ++count;
    groups.push_back(rest.first(count));
  }
  return groups;
}

std::string name_of(FileGroup files) {
  const std::string first = files[0].path;
  return files.size() == 1 ? first : fmt::format("{} to {}", first, files.back().path.string());
}

const TokenizerFiles& TextCache::tokenizer_files() {
  if (!tokenizer_files_) tokenizer_files_ = tokenizer_in_effect(options_);
  return *tokenizer_files_;
}

const Tokenizer& TextCache::tokenizer() {
  if (!tokenizer_) {
    tokenizer_.emplace(tokenizer_files(),
                       options_.tokenizer.empty() ? "the model" : options_.tokenizer);
  }
  return *tokenizer_;
}

std::optional<int32_t> TextCache::fallback_end_token() const {
  const bool applies =
      options_.task == ModelTask::causal && options_.tokenizer.empty() && options_.eos.empty();
  return applies ? options_.model_end_token : std::nullopt;
}

std::string TextCache::key(const SourceFile& file) {
  if (!settings_digest_) {
    Digest settings;
    settings.add(cache_version);
    for (const auto& [name, content] : tokenizer_files()) {
      // A run rewrites this file, and its resume must still find the same cache.
      if (name != "generation_config.json") settings.add(content);
    }
    settings.add(options_.eos);
    settings.add(static_cast<int64_t>(options_.task));
    for (const std::string& name : options_.class_names) settings.add(name);
    settings_digest_ = settings.value();
  }
  if (std::error_code ignored; !fs::is_regular_file(file.path, ignored)) {
    refuse("{} is not a plain file. A pipe can go through `weft tokenize`.", file.path.string());
  }
  Digest digest;
  digest.add(*settings_digest_);
  digest.add(static_cast<int64_t>(file.kind));
  if (const auto end_token = fallback_end_token()) digest.add(*end_token);
  digest.add(hash_file(file.path, options_.file_hashes));
  return digest.text();
}

std::string TextCache::key(FileGroup files) {
  Digest digest;
  for (const SourceFile& file : files) digest.add(key(file));
  return digest.text();
}

fs::path TextCache::path_for(const std::string& key, bool of_samples) const {
  // Samples are stored truncated, so their name has the length. A stream serves any length.
  return options_.cache_folder / (of_samples
                                      ? fmt::format("{}-{}.samples", key, options_.sequence_length)
                                      : key + ".tokens");
}

std::optional<CachedText> TextCache::find(FileGroup files) {
  // This spares `weft plan` from reading text that has never been tokenised.
  if (!path_exists(options_.cache_folder)) return {};
  const std::string name = key(files);
  if (auto stream = open_cache(path_for(name, false), name_of(files))) return stream;
  return open_cache(path_for(name, true), name_of(files));
}

RowFormat TextCache::format_for(FileGroup files) {
  RowFormat format{.end_token = tokenizer().end_token(options_.eos),
                   .sequence_length = options_.sequence_length,
                   .class_names = options_.class_names};
  if (!format.end_token) format.end_token = fallback_end_token();
  const bool causal = options_.task == ModelTask::causal;
  const bool has_rows = files[0].kind == FileKind::json_lines;
  for (const SourceFile& file : files) require_content(file);
  if (has_rows) {
    const JsonRow row = first_row(files[0].path);
    if (options_.task == ModelTask::classify) format.kind = RowKind::labelled;
    if (causal && row.has_completion) format.kind = RowKind::completion;
  }
  if (causal && !format.end_token && (has_rows || files.size() > 1)) {
    refuse_without_end_token(files[0].path);
  }
  return format;
}

fs::path TextCache::build(FileGroup files, const std::function<void()>& between_chunks) {
  const RowFormat format = format_for(files);
  const bool of_samples = format.kind != RowKind::document;
  fs::path path = path_for(key(files), of_samples);
  CacheWriter writer(path, format, format.token_type(tokenizer()));
  if (!encoder_) encoder_.emplace(tokenizer(), /*threads=*/0);
  encoder_->encode(files, format, [&](const EncodedChunk& chunk) {
    between_chunks();
    writer.append(chunk);
  });
  // The cache would otherwise hold the tokens of the new text under the key of the old one.
  for (const SourceFile& file : files) {
    if (hash_file(file.path) == hash_file(file.path, options_.file_hashes)) continue;
    refuse("{} changed while it was being tokenised. Run the command again.", file.path.string());
  }
  writer.publish();
  return path;
}

}  // namespace weft
