#include "tokenizer/files.h"

#include "base/words.h"
#include "io/file.h"
#include "io/json_file.h"
#include "tokenizer/byte_alphabet.h"
#include "tokenizer/spec.h"

namespace weft {

namespace fs = std::filesystem;
using tokenizing::Json;

namespace {

constexpr int64_t max_file_bytes = int64_t{256} << 20;
constexpr const char* config_name = "tokenizer_config.json";

Json parse_file(const TokenizerFiles& files, const std::string& file, const std::string& origin) {
  const auto entry = files.find(file);
  if (entry == files.end()) return Json::object();
  const std::string name = file + " of " + origin;
  Json value = decode_json(entry->second, name);
  if (!value.is_object()) refuse("{} does not hold a JSON object.", name);
  return value;
}

TokenizerFiles bytes_files() {
  // Byte 0 is the EOS token, because text does not use it and 256 tokens leave no other. The config
  // does not name it, because transformers would then match it in the text as a special token.
  const Json config = {{"tokenizer_class", "PreTrainedTokenizerFast"}};
  return {{"tokenizer.json", tokenizing::bytes_tokenizer_json()}, {config_name, config.dump(2)}};
}

void copy_end_token(TokenizerFiles& files, const fs::path& model_config,
                    const std::string& origin) {
  if (!path_exists(model_config)) return;
  if (!tokenizing::token_with_role(files, "eos_token", origin).empty()) return;
  files["config.json"] = read_text_file(model_config);
  const std::string token = tokenizing::model_end_token(files, origin);
  files.erase("config.json");
  if (token.empty()) return;
  Json config = parse_file(files, config_name, origin);
  config["eos_token"] = token;
  files[config_name] = config.dump(2);
}

}  // namespace

std::map<int64_t, tokenizing::ListedToken> tokenizing::listed_tokens(Json spec) {
  std::map<int64_t, ListedToken> tokens;
  for (Json& token : spec["added_tokens"]) {
    if (!token.is_object() || !token["id"].is_number_integer()) continue;
    if (!token["content"].is_string()) continue;
    tokens.emplace(token["id"].get<int64_t>(),
                   ListedToken{token["content"], token["special"] == true});
  }
  if (!spec["model"].is_object()) return tokens;
  for (const auto& token : spec["model"]["vocab"].items()) {
    if (!token.value().is_number_integer()) continue;
    tokens.emplace(token.value().get<int64_t>(), ListedToken{token.key()});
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

std::string tokenizing::token_with_role(const TokenizerFiles& files, const char* role,
                                        const std::string& origin) {
  for (const char* file : {config_name, "special_tokens_map.json"}) {
    Json token = parse_file(files, file, origin)[role];
    if (token.is_object()) token = Json(token["content"]);
    if (token.is_string()) return token;
  }
  return "";
}

std::string tokenizing::model_end_token(const TokenizerFiles& files, const std::string& origin) {
  Json id = parse_file(files, "config.json", origin)["eos_token_id"];
  if (id.is_array() && !id.empty()) id = Json(id.front());
  if (id.is_string()) {
    std::string digits = id;
    std::erase(digits, '_');
    id = Json::parse(digits, nullptr, /*allow_exceptions=*/false);
  }
  if (!id.is_number()) return "";
  for (const auto& [listed_id, token] :
       listed_tokens(parse_file(files, "tokenizer.json", origin))) {
    if (id == listed_id) return token.text;
  }
  return "";
}

TokenizerFiles read_tokenizer_files(const std::string& location) {
  if (folded(location) == "bytes") return bytes_files();
  if (!path_exists(location)) {
    refuse(
        "the tokenizer {} does not exist. Name a folder with tokenizer.json, that file, or "
        "`bytes`.",
        location);
  }
  const fs::path given = fs::absolute(location);
  const fs::path main = fs::is_directory(given) ? given / "tokenizer.json" : given;
  if (!path_exists(main)) {
    refuse(
        "{} has no tokenizer.json. transformers writes one with "
        "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER).",
        location);
  }
  TokenizerFiles files = {{"tokenizer.json", read_file_bytes(main, max_file_bytes)}};
  for (const char* name : tokenizing::file_names) {
    const fs::path file = main.parent_path() / name;
    if (!files.contains(name) && path_exists(file))
      files[name] = read_file_bytes(file, max_file_bytes);
  }
  copy_end_token(files, main.parent_path() / "config.json", location);
  return files;
}

}  // namespace weft
