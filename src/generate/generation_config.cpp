#include "generate/generation_config.h"

#include <nlohmann/json.hpp>

#include "data/json_file.h"
#include "model/families/fields.h"
#include "model/families/spelling.h"

namespace weft {
namespace {

using families::Fields;
using nlohmann::json;

constexpr const char* file_name = "generation_config.json";

/// What weft lacks, each with the value that turns it off.
constexpr const char* unsupported_fields = R"({
  "num_beams": 1, "penalty_alpha": 0, "min_length": 0, "min_new_tokens": 0, "min_p": 0,
  "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "no_repeat_ngram_size": 0,
  "guidance_scale": 1, "bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [],
  "sequence_bias": [], "stop_strings": [], "forced_bos_token_id": null,
  "forced_eos_token_id": null, "exponential_decay_length_penalty": null})";

std::vector<int64_t> end_tokens(const json& values, const Fields& fields) {
  const std::string key = "eos_token_id";
  if (!fields.has(key)) return {};
  if (values[key].is_array()) return fields.indices(key);
  return {fields.integer(key, -1, INT32_MAX)};
}

}  // namespace

GenerationConfig read_generation_config(const ModelFiles& model) {
  const auto file = model.side_files.find(file_name);
  if (file == model.side_files.end()) return {};
  json values = parse_json(decode_text(file->second, file_name), file_name);
  if (!values.is_object()) refuse("{} must hold a JSON object.", file_name);
  families::respell(values);
  const Fields fields(values, nullptr, "", file_name);

  GenerationConfig config{.end_tokens = end_tokens(values, fields)};
  if (fields.has("do_sample")) config.samples = fields.flag("do_sample");
  if (fields.has("temperature")) config.temperature = fields.number("temperature", 0, 1e6);
  if (fields.has("top_k")) config.top_k = fields.integer("top_k", 0, INT32_MAX);
  if (fields.has("top_p")) config.top_p = fields.number("top_p", 0, 1);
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

std::vector<int64_t> end_tokens_of_config(const ModelFiles& model) {
  json values = parse_json(model.config, "config.json");
  families::respell(values);
  return end_tokens(values, Fields(values, nullptr));
}

}  // namespace weft
