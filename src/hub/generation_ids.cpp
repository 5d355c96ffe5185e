// Training does not read generation_config.json, and on token files it needs no tokenizer. So a
// malformed file is carried along unchanged, and is refused only by a command that needs it.
#include "hub/generation_ids.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "architecture/families/spelling.h"
#include "hub/generation_config.h"
#include "io/json_file.h"
#include "tokenizer/files.h"
#include "tokenizer/tokenizer.h"

namespace weft {
namespace {

using nlohmann::json;

constexpr const char* tokenizer_name = "tokenizer.json";
constexpr const char* end_key = "eos_token_id";
constexpr const char* start_key = "bos_token_id";
constexpr const char* pad_key = "pad_token_id";

/// Returns an empty object for an absent file, and nothing for a malformed one.
std::optional<json> object_in(const SideFiles& files, const std::string& name) {
  if (!files.contains(name)) return json::object();
  try {
    json values = decode_json(files.at(name), name);
    return values.is_object() ? std::optional(std::move(values)) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// Always returns a list, though the file may have one id or none.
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

/// The text of each token, keyed by its id as a JSON value.
std::map<json, std::string> token_texts(const SideFiles& files) {
  std::map<json, std::string> texts;
  for (const auto& [id, token] : tokenizing::listed_tokens(files)) texts[id] = token.text;
  return texts;
}

/// Returns the id that `eos` names, or null. Without a tokenizer, only a number can name a token.
json end_token_in(const SideFiles& files, const std::string& eos) {
  try {
    const std::optional<int32_t> id = Tokenizer(files).end_token(eos);
    return id ? json(*id) : json();
  } catch (const Error&) {
    const json id = json::parse(eos, nullptr, false);
    return id.is_number_unsigned() && id <= INT32_MAX ? id : json();
  }
}

std::vector<int32_t> special_tokens_in(const SideFiles& files) {
  std::vector<int32_t> ids;
  for (const auto& [id, token] : tokenizing::listed_tokens(files)) {
    if (token.special && std::in_range<int32_t>(id)) ids.push_back(static_cast<int32_t>(id));
  }
  return ids;
}

/// The ids in config.json. A generation_config.json hides them, so they are copied into it.
json inherited_ids(const std::string& config, const char* key,
                   const std::vector<int32_t>& special) {
  try {
    return special_ids_of_config(config, key, special);
  } catch (const Error&) {
    return json::array();
  }
}

}  // namespace

std::optional<int32_t> end_token_of_config(const SideFiles& files, const std::string& config) {
  try {
    if (!tokenizing::named_end_token(files, "the model").empty()) return {};
    const auto ids = special_ids_of_config(config, end_key, special_tokens_in(files));
    return ids.empty() ? std::nullopt : std::optional(narrow<int32_t>(ids.front()));
  } catch (const Error&) {
    return {};
  }
}

void drop_ids_of_former_tokenizer(SideFiles& files, const SideFiles& before) {
  if (!before.contains(tokenizer_name) || !files.contains(tokenizer_name)) return;
  if (before.at(tokenizer_name) == files.at(tokenizer_name)) return;
  const std::optional<json> original = object_in(files, generation_config_name);
  if (!original) return;
  std::map<json, std::string> former = token_texts(before);
  std::map<json, std::string> present = token_texts(files);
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
  if (values != *original) files[generation_config_name] = json_file_text(values);
}

void add_end_token(SideFiles& files, const std::string& eos, const std::string& config) {
  std::optional<json> values = object_in(files, generation_config_name);
  json id = end_token_in(files, eos);
  if (id.is_null() && eos.empty()) {
    if (const auto fallback = end_token_of_config(files, config)) id = *fallback;
  }
  if (!values || id.is_null()) return;
  json ids = ids_under(*values, end_key);
  if (std::count(ids.begin(), ids.end(), id) > 0) return;
  if (ids.empty()) {
    const std::vector<int32_t> special = special_tokens_in(files);
    ids = inherited_ids(config, end_key, special);
    if (!files.contains(generation_config_name)) {
      if (std::count(ids.begin(), ids.end(), id) > 0) return;
      for (const char* key : {start_key, pad_key}) {
        set_ids(*values, key, inherited_ids(config, key, special));
      }
    }
  }
  if (std::count(ids.begin(), ids.end(), id) == 0) ids.push_back(id);
  set_ids(*values, end_key, ids);
  files[generation_config_name] = json_file_text(*values);
}

}  // namespace weft
