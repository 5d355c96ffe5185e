#include "data/text_cache.h"

#include "base/words.h"
#include "data/corpus_encoder.h"
#include "io/hash.h"
#include "io/text_file.h"
#include "tokenizer/side_settings.h"

namespace weft {

namespace fs = std::filesystem;

namespace {

/// Raise this whenever a change would turn the same text into a different cache file.
constexpr int64_t cache_version = 3;

bool has_text(const Row& row) {
  if (row.shape == RowShape::text) {
    return !row.text(FieldRole::text).empty() || !row.text(FieldRole::text_pair).empty();
  }
  return row.shape != RowShape::completion || !row[FieldRole::prompt]->text.empty() ||
         !row[FieldRole::completion]->text.empty();
}

RowKind kind_for(const Row& row, const DataOptions& options) {
  if (options.task == ModelTask::classify) return RowKind::labelled;
  if (options.task != ModelTask::causal && !options.pairs) return RowKind::document;
  const RowKind kind = causal_kind(row.shape);
  if (kind == RowKind::choices || (kind == RowKind::pair) == options.pairs) return kind;
  refuse("{}: {}", row.place.text(),
         options.pairs ? "model.task=preference needs rows of \"prompt\", \"chosen\" and "
                         "\"rejected\". Name their fields with data.field, or change the task."
                       : "the row is a preference pair. Set model.task=preference, or train on its "
                         "better side with data.field = completion=chosen.");
}

}  // namespace

std::optional<Row> require_content(const SourceFile& file, const RowParser& parser) {
  if (!file.has_rows()) {
    std::string start;
    TextReader(file.path, Cleaning::none).read(start);
    if (!start.empty() && start != "\uFEFF") return {};
    refuse("{} is empty. Remove it, or name only the other files.", file.path.string());
  }
  const std::unique_ptr<RowReader> reader = open_rows(file, parser);
  std::optional<Row> first;
  bool found = false;
  for (RowBlock block; !found && reader->read({}, block);) {
    block.for_each(file.path.native(), [&](std::string_view json, const RowPlace& place) {
      Row row = parser.parse(json, place, block.has_cells);
      found = has_text(row);
      if (!first) first = std::move(row);
      return !found;
    });
  }
  if (found) return first;
  refuse("{} has no rows with text. Remove it, or name only the other files.", file.path.string());
}

void put_chat_template(const DataOptions& options, TokenizerFiles& files) {
  if (options.chat_template.empty()) return;
  set_chat_template(files, options.saved_chat_template ? *options.saved_chat_template
                                                       : read_text_file(options.chat_template));
}

TokenizerFiles tokenizer_in_effect(const DataOptions& options) {
  TokenizerFiles files = options.tokenizer.empty() ? options.model_tokenizer
                         : options.saved_tokenizer ? *options.saved_tokenizer
                                                   : read_tokenizer_files(options.tokenizer);
  put_chat_template(options, files);
  return files;
}

void refuse_uncached(const std::string& name, const DataOptions& options) {
  refuse(
      "the tokens of {} are not in {}. The file has just changed, or not all ranks see that "
      "folder: set data.cache to one on a shared file system.",
      name, options.cache_folder.string());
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
    for (const std::string& entry : options_.fields) settings.add(entry);
    settings.add(options_.pairs ? 1 : 0);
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

const ChatSettings& TextCache::chat_settings() {
  if (!chat_settings_)
    chat_settings_.emplace(tokenizer_files(), options_.score, options_.chat_date);
  return *chat_settings_;
}

fs::path TextCache::path_for(const std::string& key, bool of_samples, bool of_chats) {
  // Samples are stored truncated, so their name has the length. A stream serves any length.
  if (!of_samples) return options_.cache_folder / (key + ".tokens");
  Digest chat;
  if (of_chats) chat.add(chat_settings().json);
  return options_.cache_folder / fmt::format("{}-{}{}.samples", key, options_.sequence_length,
                                             of_chats ? "-" + chat.text() : "");
}

fs::path TextCache::path_for(FileGroup files, const RowFormat& format) {
  return path_for(key(files), format.kind != RowKind::document, format.chat.has_value());
}

std::optional<CachedText> TextCache::find(FileGroup files) {
  // This spares `weft plan` from reading text that has never been tokenised.
  if (!path_exists(options_.cache_folder)) return {};
  const std::string name = key(files);
  if (auto stream = open_cache(path_for(name, false, false), name_of(files))) return stream;
  if (!files[0].has_rows()) return {};
  if (auto samples = open_cache(path_for(name, true, false), name_of(files))) return samples;
  return open_cache(path_for(name, true, true), name_of(files));
}

RowFormat TextCache::format_for(FileGroup files) {
  RowFormat format{.end_token = tokenizer().end_token(options_.eos),
                   .sequence_length = options_.sequence_length,
                   .class_names = options_.class_names,
                   .parser = RowParser(options_.fields, options_.pairs)};
  if (!format.end_token) format.end_token = fallback_end_token();
  const std::optional<Row> row = require_content(files[0], format.parser);
  if (row) format.kind = kind_for(*row, options_);
  if (format.kind == RowKind::choices) {
    const std::string start = tokenizing::token_with_role(
        tokenizing::side_settings(tokenizer_files(), "the tokenizer"), "bos_token");
    format.start_token = start.empty() ? format.end_token : tokenizer().find(start);
    return format;
  }
  const bool causal = options_.task == ModelTask::causal || options_.pairs;
  if (causal && row && row->is_chat()) format.chat = chat_settings();
  if (causal && !format.end_token && !format.chat && (row || files.size() > 1)) {
    refuse_without_end_token(files[0].path);
  }
  return format;
}

}  // namespace weft
