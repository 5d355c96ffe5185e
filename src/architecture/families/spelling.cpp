#include "architecture/families/spelling.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <nlohmann/json.hpp>

namespace weft::families {
namespace {

using nlohmann::json;

std::string lower_without(std::string text, std::string_view dropped) {
  std::erase_if(text, [&](char letter) { return dropped.find(letter) != dropped.npos; });
  std::transform(text.begin(), text.end(), text.begin(),
                 [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

void unquote(json& value) {
  constexpr size_t longest_number = 32;
  if (!value.is_string() || value.get_ref<std::string&>().size() > longest_number) return;
  const json unquoted = json::parse(lower_without(value.get<std::string>(), "_"), nullptr, false);
  if (unquoted.is_number() || unquoted.is_boolean()) value = unquoted;
}

void refuse_near_miss(const std::string& key, const json& defaults, const Family& family) {
  // Private keys, such as the _num_labels that early versions of transformers saved.
  if (key.starts_with('_')) return;
  std::vector<std::string> known;
  for (const auto& item : defaults.items()) known.push_back(item.key());
  for (const Alias& names : family.aliases) known.emplace_back(names.alias);
  for (const Feature& feature : unsupported_objects) known.emplace_back(feature.key);
  const std::string letters = lower_without(key, "-_ ");
  for (const std::string& meant : known) {
    if (meant != key && lower_without(meant, "-_ ") == letters) {
      refuse("config.json: transformers would ignore \"{:.100}\". Spell it {}.", key, meant);
    }
  }
}

void rename_yarn(json& config) {
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (!is_filled_object(config, key)) continue;
    for (const char* type : {"rope_type", "type"}) {
      if (config[key].value(type, json()) == "yarn") config[key][type] = "longrope";
    }
  }
}

}  // namespace

void respell(json& value) {
  constexpr double exact_integers = 0x1p53;
  if (value.is_structured()) {
    for (json& item : value) respell(item);
  }
  unquote(value);
  if (!value.is_number_float()) return;
  const auto number = value.get<double>();
  if (std::abs(number) < exact_integers && number == std::trunc(number)) {
    value = static_cast<int64_t>(number);
  }
}

json respelt(const json& config, const Family& family) {
  const json defaults = defaults_of(family);
  json values = without_aliases(config, family);
  for (auto& [key, value] : values.get_ref<json::object_t&>()) {
    if (!defaults.contains(key)) {
      refuse_near_miss(key, defaults, family);
    } else if (defaults[key].is_number_float() || key == "clip_qkv" ||
               key == "final_logit_softcapping") {
      // transformers takes no integer for a float. The two named keys may default to null.
      unquote(value);
      if (value.is_number()) value = value.get<double>();
    } else if (!defaults[key].is_string() && key != "id2label") {  // A class may be named "1".
      respell(value);
    }
  }
  // transformers reads null as the family's default scaling.
  if (values.contains("rope_parameters") && values["rope_parameters"].is_null()) {
    values.erase("rope_parameters");
  }
  if (family.yarn_is_longrope) rename_yarn(values);
  return values;
}

bool is_filled_object(const json& config, const std::string& key) {
  return config.contains(key) && config[key].is_object() && !config[key].empty();
}

namespace {

/// Moves an option to a top-level key.
void hoist(json& options, const char* option, json& config, const char* key) {
  if (!options[option].is_null()) config[key] = options[option];
  options.erase(option);
}

void name_rope_type(json& options) {
  if (options["rope_type"].is_null()) options["rope_type"] = options["type"];
  if (options["rope_type"].is_null()) options["rope_type"] = "default";
  options.erase("type");
}

/// Returns the options of the full layers, and leaves only those of the sliding layers behind.
json take_full_layers(json& config, const json& defaults) {
  json layers = json::object();
  if (is_filled_object(config, "rope_parameters")) layers = config["rope_parameters"];
  config.erase("rope_parameters");
  const Fields fields(layers, nullptr, "rope_parameters.");
  for (const std::string& key : fields.keys()) {
    if (key != "full_attention" && key != "sliding_attention") {
      fields.reject(key, "this family's are set under full_attention and sliding_attention");
    }
  }
  if (fields.object("sliding_attention")) {
    json& sliding = layers["sliding_attention"];
    name_rope_type(sliding);
    if (defaults.contains("rope_local_base_freq")) {
      hoist(sliding, "rope_theta", config, "rope_local_base_freq");
    } else if (sliding.value("rope_theta", json()) == defaults["rope_theta"]) {
      sliding.erase("rope_theta");
    }
    if (sliding != json{{"rope_type", "default"}}) {
      config["rope_parameters"] = {{"sliding_attention", sliding},
                                   {"full_attention", json::object()}};
    }
  }
  json full = fields.object("full_attention") ? layers["full_attention"] : json::object();
  if (is_filled_object(config, "rope_scaling")) full.update(config["rope_scaling"]);
  return full;
}

}  // namespace

void respell_rope(json& config, const Family& family) {
  const json defaults = defaults_of(family);
  const bool is_scaled_by_default = is_filled_object(defaults, "rope_parameters");
  json options = is_scaled_by_default ? defaults["rope_parameters"] : json::object();
  if (family.rope_by_layer) {
    options = take_full_layers(config, defaults);
  } else {
    for (const char* key : {"rope_parameters", "rope_scaling"}) {
      if (is_filled_object(config, key)) options = config[key];
    }
    config.erase("rope_parameters");
  }
  const bool is_neox = defaults.contains("rotary_pct");
  hoist(options, "rope_theta", config, is_neox ? "rotary_emb_base" : "rope_theta");
  hoist(options, "partial_rotary_factor", config, is_neox ? "rotary_pct" : "partial_rotary_factor");
  name_rope_type(options);
  const bool is_plain = options.size() == 1 && options["rope_type"] == "default";
  config["rope_scaling"] = is_plain && !is_scaled_by_default ? json() : options;
}

void flatten_rope(json& config, const Family& family) {
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    Fields(config, nullptr).object(key);  // Refuses any other kind of value.
  }
  respell_rope(config, family);
  config[local_rope_key] = config["rope_parameters"]["sliding_attention"];
  config.erase("rope_parameters");
}

}  // namespace weft::families
