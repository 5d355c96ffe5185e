// Training reads no generation_config.json, and on token files no tokenizer. So a malformed one is
// carried along as it is, and refused by the command that needs it.
#include "hub/generation_ids.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "data/json_file.h"
#include "data/tokenizer.h"
#include "model/families/spelling.h"

namespace weft {
namespace {

using nlohmann::json;

constexpr const char* file_name = "generation_config.json";
constexpr const char* tokenizer_name = "tokenizer.json";
constexpr const char* end_key = "eos_token_id";
constexpr const char* start_key = "bos_token_id";
constexpr const char* pad_key = "pad_token_id";

/// An empty object for an absent file, and nothing for a malformed one.
std::optional<json> object_in(const SideFiles& files, const std::string& name) {
  if (!files.contains(name)) return json::object();
  try {
    json values = parse_json(decode_text(files.at(name), name), name);
    return values.is_object() ? std::optional(std::move(values)) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// Always a list, though the file may have one id or none.
json ids_under(const json& values, const char* key) {
  json ids = values.value(key, json());
  families::respell(ids);
  if (ids.is_null()) return json::array();
  return ids.is_array() ? ids : json::array({ids});
}

void set_ids(json& values, const char* key, const json& ids) {
  values[key] = ids.size() == 1 ? ids.front() : ids;
  if (ids.empty()) values.erase(key);
}

/// By id. Not through Tokenizer, since the former one may be of a kind that weft cannot run.
std::map<json, json> tokens_in(const SideFiles& files) {
  json spec = object_in(files, tokenizer_name).value_or(json::object());
  std::map<json, json> tokens;
  if (spec["model"].is_object() && spec["model"]["vocab"].is_object()) {
    for (const auto& token : spec["model"]["vocab"].items()) tokens[token.value()] = token.key();
  }
  for (json& token : spec["added_tokens"]) {
    if (token.is_object()) tokens[token["id"]] = token["content"];
  }
  return tokens;
}

/// Null if there is none. Without a tokenizer only digits name a token.
json end_token_in(const SideFiles& files, const std::string& eos) {
  try {
    const std::optional<int32_t> id = Tokenizer(files).end_token(eos);
    return id ? json(*id) : json();
  } catch (const Error&) {
    const json id = json::parse(eos, nullptr, false);
    return id.is_number_unsigned() && id <= INT32_MAX ? id : json();
  }
}

/// Those of config.json, which a generation_config.json with ids of its own would hide. Only
/// special tokens count: a config that was trained with another tokenizer still has the ids of its
/// first.
json ids_of_config(const SideFiles& files, const std::string& config) {
  json spec = object_in(files, tokenizer_name).value_or(json::object());
  const json values = parse_json(config, "config.json");
  json by_key;
  for (const char* key : {end_key, start_key, pad_key}) {
    json& kept = by_key[key] = json::array();
    for (const json& id : ids_under(values, key)) {
      for (json& token : spec["added_tokens"]) {
        if (token.is_object() && token["id"] == id && token["special"] == true) kept.push_back(id);
      }
    }
  }
  return by_key;
}

void write(SideFiles& files, const json& values) {
  files[file_name] = values.dump(2, ' ', false, json::error_handler_t::replace) + "\n";
}

}  // namespace

void drop_ids_of_former_tokenizer(SideFiles& files, const SideFiles& before) {
  if (!before.contains(tokenizer_name) || !files.contains(tokenizer_name)) return;
  if (before.at(tokenizer_name) == files.at(tokenizer_name)) return;
  const std::optional<json> original = object_in(files, file_name);
  if (!original) return;
  std::map<json, json> former = tokens_in(before);
  std::map<json, json> present = tokens_in(files);
  if (former == present) return;

  json values = *original;
  for (const char* key : {end_key, start_key, pad_key}) {
    json kept = json::array();
    for (const json& id : ids_under(values, key)) {
      if (former[id] == present[id]) kept.push_back(id);
    }
    set_ids(values, key, kept);
  }
  if (!values.contains(end_key)) {
    if (const json id = end_token_in(files, ""); !id.is_null()) values[end_key] = id;
  }
  if (values != *original) write(files, values);
}

void add_end_token(SideFiles& files, const std::string& eos, const std::string& config) {
  std::optional<json> values = object_in(files, file_name);
  const json id = end_token_in(files, eos);
  if (!values || id.is_null()) return;
  json ids = ids_under(*values, end_key);
  if (std::count(ids.begin(), ids.end(), id) > 0) return;
  if (ids.empty()) {
    const json inherited = ids_of_config(files, config);
    ids = inherited[end_key];
    if (!files.contains(file_name)) {
      for (const char* key : {start_key, pad_key}) set_ids(*values, key, inherited[key]);
    }
  }
  if (std::count(ids.begin(), ids.end(), id) == 0) ids.push_back(id);
  set_ids(*values, end_key, ids);
  write(files, *values);
}

}  // namespace weft
