#include "tokenizer/files.h"

#include "base/words.h"
#include "io/file.h"
#include "io/json_file.h"
#include "tokenizer/byte_alphabet.h"
#include "tokenizer/side_settings.h"
#include "tokenizer/vocabulary_files.h"

namespace weft {

namespace fs = std::filesystem;
using tokenizing::Json;

namespace {

constexpr int64_t max_file_bytes = int64_t{256} << 20;
constexpr const char* config_name = "tokenizer_config.json";

TokenizerFiles bytes_files() {
  // Byte 0 is the EOS token, because text does not use it and 256 tokens leave no other. The config
  // does not name it, because transformers would then match it in the text as a special token.
  const Json config = {{"tokenizer_class", "PreTrainedTokenizerFast"}};
  return {{"tokenizer.json", tokenizing::bytes_tokenizer_json()}, {config_name, config.dump(2)}};
}

using tokenizing::ordinary_end_key;

Json model_field(const fs::path& model_config, const char* key, const std::string& origin) {
  const TokenizerFiles model = {{"config.json", read_text_file(model_config)}};
  return tokenizing::parse_file(model, "config.json", origin)[key];
}

/// The token of config.json's first eos_token_id.
tokenizing::ListedToken model_end_token(const TokenizerFiles& files, const fs::path& model_config,
                                        const std::string& origin) {
  Json id = model_field(model_config, "eos_token_id", origin);
  if (id.is_array() && !id.empty()) id = Json(id.front());
  if (id.is_string()) {
    std::string digits = id;
    std::erase(digits, '_');
    id = Json::parse(digits, nullptr, /*allow_exceptions=*/false);
  }
  if (!id.is_number()) return {};
  for (const auto& [listed_id, token] : tokenizing::listed_tokens(files)) {
    if (id == listed_id) return token;
  }
  return {};
}

void copy_end_token(TokenizerFiles& files, const fs::path& model_config,
                    const std::string& origin) {
  if (!path_exists(model_config) || !tokenizing::named_end_token(files, origin).empty()) return;
  const tokenizing::ListedToken token = model_end_token(files, model_config, origin);
  if (token.text.empty()) return;
  Json config = tokenizing::parse_file(files, config_name, origin);
  config[token.special ? "eos_token" : ordinary_end_key] = token.text;
  files[config_name] = config.dump(2);
}

/// Qwen's vocabulary files look like GPT-2's, so only the model can tell them apart.
void infer_qwen_class(TokenizerFiles& files, const fs::path& model_config,
                      const std::string& origin) {
  if (files.contains("tokenizer.json") || !path_exists(model_config)) return;
  Json config = tokenizing::parse_file(files, config_name, origin);
  if (config["tokenizer_class"].is_string()) return;
  const Json type = model_field(model_config, "model_type", origin);
  const std::string family = type.is_string() ? type.get<std::string>() : "";
  if (!family.starts_with("qwen")) return;
  config["tokenizer_class"] = family.starts_with("qwen3_5") ? "Qwen3_5Tokenizer" : "Qwen2Tokenizer";
  files[config_name] = config.dump(2);
}

}  // namespace

std::map<int64_t, tokenizing::ListedToken> tokenizing::listed_tokens(const TokenizerFiles& files) {
  std::map<int64_t, ListedToken> tokens;
  try {
    Json spec = tokenizer_spec(files, "");
    add_side_tokens(spec, side_settings(files, ""));
    for (Json& token : spec["added_tokens"]) {
      if (!token["id"].is_number_integer()) continue;
      tokens.emplace(token["id"].get<int64_t>(),
                     ListedToken{token["content"], token["special"] == true});
    }
    for (const auto& token : spec["model"]["vocab"].items()) {
      if (!token.value().is_number_integer()) continue;
      tokens.emplace(token.value().get<int64_t>(), ListedToken{token.key()});
    }
  } catch (const Error&) {  // A command that needs the tokenizer reports what is wrong with it.
  } catch (const Json::exception&) {
  }
  return tokens;
}

std::string tokenizing::bytes_tokenizer_json() {
  Json vocabulary;
  for (int byte = 0; byte < 256; ++byte) {
    vocabulary[spell_bytes(std::string(1, static_cast<char>(byte)))] = byte;
  }
  const Json byte_level = {{"type", "ByteLevel"},
                           {"add_prefix_space", false},
                           {"trim_offsets", false},
                           {"use_regex", false}};
  const Json model = {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}};
  return Json{{"version", "1.0"},
              {"added_tokens", Json::array()},
              {"pre_tokenizer", byte_level},
              {"decoder", byte_level},
              {"model", model}}
      .dump();
}

std::string tokenizing::named_end_token(const TokenizerFiles& files, const std::string& origin) {
  const Json settings = side_settings(files, origin);
  const std::string token = token_with_role(settings, "eos_token");
  return token.empty() ? token_with_role(settings, ordinary_end_key) : token;
}

bool has_vocabulary(const TokenizerFiles& files) {
  return files.contains("tokenizer.json") || files.contains("vocab.txt") ||
         files.contains("vocab.json");
}

fs::path main_tokenizer_file(const fs::path& location) {
  if (!fs::is_directory(location)) return location;
  for (const char* name : {"tokenizer.json", "vocab.json", "vocab.txt"}) {
    if (path_exists(location / name)) return location / name;
  }
  return location / "tokenizer.json";
}

TokenizerFiles read_tokenizer_files(const std::string& location) {
  if (folded(location) == "bytes") return bytes_files();
  if (!path_exists(location)) {
    refuse(
        "the tokenizer {} does not exist. Name a folder with tokenizer.json, that file, or "
        "`bytes`.",
        location);
  }
  const fs::path main = main_tokenizer_file(fs::absolute(location));
  if (!path_exists(main)) {
    refuse(
        "{} has no tokenizer.json. transformers writes one with "
        "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER).",
        location);
  }
  TokenizerFiles files;
  if (main.filename() != "vocab.json" && main.filename() != "vocab.txt") {
    files["tokenizer.json"] = read_file_bytes(main, max_file_bytes);
  }
  for (const char* name : tokenizing::file_names) {
    const fs::path file = main.parent_path() / name;
    if (!files.contains(name) && path_exists(file))
      files[name] = read_file_bytes(file, max_file_bytes);
  }
  infer_qwen_class(files, main.parent_path() / "config.json", location);
  copy_end_token(files, main.parent_path() / "config.json", location);
  return files;
}

}  // namespace weft
