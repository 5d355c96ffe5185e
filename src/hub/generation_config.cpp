#include "hub/generation_config.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "architecture/families/fields.h"
#include "architecture/families/spelling.h"
#include "io/json_file.h"
#include "tokenizer/files.h"
#include "tokenizer/tokenizer.h"

namespace weft {
namespace {

using families::Fields;
using nlohmann::json;

/// The fields that weft does not implement, each with the value that turns it off.
constexpr const char* unsupported_fields = R"({
  "num_beams": 1, "penalty_alpha": 0, "min_length": 0, "min_new_tokens": 0, "top_h": null,
  "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "no_repeat_ngram_size": 0,
  "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1, "guidance_scale": 1,
  "bad_words_ids": [], "force_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [],
  "sequence_bias": [], "stop_strings": [], "forced_bos_token_id": null, "max_time": null,
  "forced_eos_token_id": null, "exponential_decay_length_penalty": null, "dola_layers": null,
  "token_healing": false, "watermarking_config": null, "num_return_sequences": 1})";

std::vector<int64_t> token_ids(const json& values, const Fields& fields, const std::string& key) {
  if (!fields.has(key)) return {};
  if (values[key].is_array()) return fields.indices(key);
  return {fields.integer(key, -1, INT32_MAX)};
}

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

GenerationConfig read_generation_config(const SideFiles& files) {
  const auto file = files.find(generation_config_name);
  if (file == files.end()) return {};
  json values = decode_json(file->second, generation_config_name);
  if (!values.is_object()) refuse("{} must hold a JSON object.", generation_config_name);
  families::respell(values);
  const Fields fields(values, nullptr, "", generation_config_name);

  GenerationConfig config{.end_tokens = token_ids(values, fields, "eos_token_id")};
  if (fields.has("do_sample")) config.samples = fields.flag("do_sample");
  if (fields.has("temperature")) config.temperature = fields.number("temperature", 0, 1e6);
  if (fields.has("top_k")) config.top_k = fields.integer("top_k", 0, INT32_MAX);
  if (fields.has("top_p")) config.top_p = fields.number("top_p", 0, 1);
  if (fields.has("min_p")) config.min_p = fields.number("min_p", 0, 1);
  if (fields.has("repetition_penalty")) {
    config.repetition_penalty = fields.positive("repetition_penalty");
  }
  if (fields.has("max_new_tokens"))
    config.max_new_tokens = fields.count("max_new_tokens", INT32_MAX);
  if (fields.has("max_length")) config.max_length = fields.count("max_length", INT32_MAX);
  const json unsupported = json::parse(unsupported_fields);
  for (const auto& item : unsupported.items()) {
    if (fields.has(item.key()) && values[item.key()] != item.value()) {
      config.ignored_fields.push_back(item.key());
    }
  }
  return config;
}

std::vector<int64_t> special_ids_of_config(const std::string& config, const std::string& key,
                                           const std::vector<int32_t>& special_tokens) {
  json values = parse_json(config, "config.json");
  families::respell(values);
  std::vector<int64_t> ids = token_ids(values, Fields(values, nullptr), key);
  std::erase_if(ids, [&](int64_t id) { return std::ranges::count(special_tokens, id) == 0; });
  return ids;
}

// Training does not read generation_config.json, and on token files it needs no tokenizer. So the
// functions below carry a malformed file along unchanged. Only a command that needs it refuses it.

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
