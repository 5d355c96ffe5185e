#include "hub/generation_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "architecture/families/fields.h"
#include "architecture/families/spelling.h"
#include "io/json_file.h"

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

}  // namespace weft
