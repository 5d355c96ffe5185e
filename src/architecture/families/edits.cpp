// Edits to a config.json. A setting can have several spellings, of which transformers reads only
// one, so an edit first removes those that would take precedence over it.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "architecture/families/families.h"
#include "architecture/families/family.h"
#include "architecture/families/spelling.h"
#include "base/edit_distance.h"

namespace weft {
namespace {

using families::Family;
using families::is_filled_object;
using nlohmann::json;

struct Override {
  std::string key;
  std::string inner_key;  ///< What follows a dot.
  json value;
};

Override parse_override(const std::string& text) {
  constexpr int max_containers = 32;
  const size_t equals = text.find('=');
  if (equals == std::string::npos || equals == 0) {
    refuse("model.set takes KEY=VALUE, not '{:.100}'.", text);
  }
  const std::string path = text.substr(0, equals);
  const std::string value = text.substr(equals + 1);
  const auto opens = [](char letter) { return letter == '[' || letter == '{'; };
  if (std::count_if(value.begin(), value.end(), opens) > max_containers) {
    refuse("model.set: {:.100} holds more than {} lists and objects.", path, max_containers);
  }
  const size_t dot = path.find('.');
  Override result{.key = path.substr(0, dot),
                  .inner_key = dot == std::string::npos ? "" : path.substr(dot + 1)};
  result.value = json::parse(value, nullptr, false);
  if (result.value.is_discarded()) result.value = value;
  return result;
}

/// transformers saves layer_types even when other keys imply it, and it would override edits to
/// them.
void drop_implied_layer_types(json& config) {
  if (!config.contains("layer_types")) return;
  json bare = config;
  bare.erase("layer_types");
  try {
    const std::vector<LayerConfig> listed = model_config(config).layers;
    const std::vector<LayerConfig> implied = model_config(bare).layers;
    const auto same = [](const LayerConfig& a, const LayerConfig& b) {
      return a.window == b.window && a.has_delta_net == b.has_delta_net;
    };
    if (std::equal(listed.begin(), listed.end(), implied.begin(), same)) config = bare;
  } catch (const Error&) {
    // The overrides may fix this error. Whatever is still wrong after them is refused later.
  }
}

void refuse_unknown(const std::string& key, const json& known, const std::string& owner) {
  if (known.contains(key)) return;
  std::vector<std::string> keys;
  for (const auto& item : known.items()) keys.push_back(item.key());
  refuse("model.set: {} has no key '{:.100}'. The nearest is '{:.100}'.", owner, key,
         nearest(key, keys));
}

void set_rope(json& config, const Override& change) {
  const Family family = families::family_of(config);
  families::respell_rope(config, family);
  if (change.key != "rope_scaling" && change.key != "rope_parameters") {
    config[change.key] = change.value;
  } else if (family.rope_by_layer && change.key == "rope_parameters") {
    if (!change.inner_key.empty()) {
      refuse("model.set: give this family's rope_parameters whole, or set rope_scaling.");
    }
    config.erase("rope_scaling");
    config["rope_parameters"] = change.value;
  } else if (change.inner_key.empty()) {
    config["rope_scaling"] = change.value;
  } else {
    config["rope_scaling"][change.inner_key == "type" ? "rope_type" : change.inner_key] =
        change.value;
  }
}

void set_key(json& config, const Override& change) {
  const std::string& key = change.key;
  const bool whole = change.inner_key.empty();
  const auto rope_numbers = {"rope_theta", "rope_local_base_freq", "partial_rotary_factor",
                             "rotary_emb_base", "rotary_pct"};
  if (key == "rope_scaling" || key == "rope_parameters" ||
      (whole && std::ranges::count(rope_numbers, key) > 0)) {
    set_rope(config, change);
  } else if (!whole) {
    if (!is_filled_object(config, key)) {
      refuse("model.set: {} is not an object with keys, so set it whole.", key);
    }
    refuse_unknown(change.inner_key, config[key], key);
    config[key][change.inner_key] = change.value;
  } else if (key == "num_labels" || key == "id2label") {
    families::set_classes(config, key, change.value);
  } else if (key == "dtype" || key == "torch_dtype") {
    config["dtype"] = config["torch_dtype"] = change.value;
  } else {
    config[key] = change.value;
  }
}

bool decides_layer_types(const Override& change) {
  return change.key == "num_hidden_layers" || change.key.ends_with("_interval") ||
         change.key.find("window") != std::string::npos;
}

/// A list of the layers' kinds would take precedence over a new period of them.
void drop_list_of_period(json& config, const std::string& key) {
  if (key == "no_rope_layer_interval") config.erase("no_rope_layers");
  if (key == "full_attention_interval" || key == "sliding_window_pattern") {
    config.erase("layer_types");
  }
}

/// Setting either num_labels or id2label removes the other, so the two must agree.
void refuse_two_class_counts(const std::vector<Override>& changes) {
  const auto count = std::ranges::find(changes, "num_labels", &Override::key);
  const auto names = std::ranges::find(changes, "id2label", &Override::key);
  if (count == changes.end() || names == changes.end() || !names->inner_key.empty()) return;
  if (count->value == json(names->value.size())) return;
  refuse("model.set: id2label names {} classes, and num_labels disagrees. Leave it out.",
         names->value.size());
}

}  // namespace

void apply_overrides(json& config, const std::vector<std::string>& overrides) {
  if (!config.is_object()) refuse("config.json must hold a JSON object.");
  std::vector<Override> changes;
  for (const std::string& text : overrides) {
    changes.push_back(parse_override(text));
    if (changes.back().key == "model_type") set_key(config, changes.back());
  }
  refuse_two_class_counts(changes);
  const Family family = families::family_of(config);
  const json defaults = families::defaults_of(family);
  json known = defaults;
  known.update(config);
  for (const families::Alias& names : family.aliases) known[std::string(names.alias)] = nullptr;

  if (std::any_of(changes.begin(), changes.end(), decides_layer_types)) {
    drop_implied_layer_types(config);
  }
  for (const Override& change : changes) {
    if (defaults.contains(change.key)) drop_list_of_period(config, change.key);
  }
  config = families::without_aliases(config, family);
  for (const Override& change : changes) {
    refuse_unknown(change.key, known, fmt::format("a {} config", family.model_type));
    set_key(config, change);
    config = families::without_aliases(config, family);
  }
}

void keep_first_layers(json& config, int64_t count) {
  if (count >= std::ssize(model_config(config).layers)) return;
  config["num_hidden_layers"] = count;
  config = families::without_aliases(config, families::family_of(config));
  if (config.contains("layer_types") && config["layer_types"].is_array()) {
    json& types = config["layer_types"];
    while (std::ssize(types) > count) types.erase(types.size() - 1);
  }
}

}  // namespace weft
