#include "data/text_cache.h"

#include "data/corpus_encoder.h"
#include "io/hash.h"

namespace weft {

namespace fs = std::filesystem;

namespace {

/// Raise it when the same text would give another cache file.
constexpr int64_t cache_version = 1;
/// Every rank computes every key, so a larger file goes by a sample and its time of change.
constexpr int64_t keyed_whole_up_to = int64_t{4} << 20;

}  // namespace

TokenizerFiles tokenizer_in_effect(const DataOptions& options) {
  if (options.tokenizer.empty()) return options.model_tokenizer;
  return read_tokenizer_files(options.tokenizer);
}

void refuse_without_end_token(const std::string& source) {
  refuse("{} needs an end token, and the tokenizer's files name none. Set data.eos.", source);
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

/// A source's last .txt needs none, and one would change the fingerprint that checkpoints hold.
std::optional<int32_t> TextCache::fallback_end_token(const SourceFile& file) const {
  if (options_.task != ModelTask::causal || !options_.tokenizer.empty()) return {};
  if (!options_.eos.empty() || (file.kind == FileKind::text && file.is_last)) return {};
  return options_.model_end_token;
}

std::string TextCache::key(const SourceFile& file) {
  if (!settings_digest_) {
    Digest settings;
    settings.add(cache_version);
    for (const auto& [name, content] : tokenizer_files()) {
      // A run rewrites this one, and its resume must find the same text.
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
  if (const auto end_token = fallback_end_token(file)) digest.add(*end_token);
  const File input(file.path);
  add_sample_of(input, keyed_whole_up_to, digest);
  if (input.size() > keyed_whole_up_to) {
    digest.add(fs::last_write_time(file.path).time_since_epoch().count());
  }
  return digest.text();
}

fs::path TextCache::path_for(const std::string& key, bool of_samples) const {
  // Samples are stored truncated; a stream serves any length.
  return options_.cache_folder / (of_samples
                                      ? fmt::format("{}-{}.samples", key, options_.sequence_length)
                                      : key + ".tokens");
}

std::optional<CachedText> TextCache::find(const SourceFile& file) {
  const std::string name = key(file);
  if (auto stream = open_cache(path_for(name, false), file.path)) return stream;
  return open_cache(path_for(name, true), file.path);
}

RowFormat TextCache::format_for(const SourceFile& file) {
  RowFormat format{.end_token = tokenizer().end_token(options_.eos),
                   .sequence_length = options_.sequence_length,
                   .class_names = options_.class_names};
  if (!format.end_token) format.end_token = fallback_end_token(file);
  if (file.kind != FileKind::json_lines) return format;
  const JsonRow row = first_row(file.path);
  if (options_.task == ModelTask::classify) format.kind = RowKind::labelled;
  if (options_.task == ModelTask::causal && row.has_completion) format.kind = RowKind::completion;
  if (options_.task == ModelTask::causal && !format.end_token) refuse_without_end_token(file.path);
  return format;
}

fs::path TextCache::build(const SourceFile& file, int threads) {
  const RowFormat format = format_for(file);
  const bool of_samples = format.kind != RowKind::document;
  fs::path path = path_for(key(file), of_samples);
  CacheWriter writer(path, format, format.token_type(tokenizer()));
  CorpusEncoder encoder(tokenizer(), format, threads,
                        [&](const EncodedChunk& chunk) { writer.append(chunk); });
  encoder.add(file);
  encoder.finish();
  writer.publish();
  return path;
}

}  // namespace weft
