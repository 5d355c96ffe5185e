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
    } else if (defaults[key].is_number_float()) {
      unquote(value);
    } else if (!defaults[key].is_string() && key != "id2label") {  // A class may be named "1".
      respell(value);
    }
  }
  return values;
}

bool is_filled_object(const json& config, const std::string& key) {
  return config.contains(key) && config[key].is_object() && !config[key].empty();
}

void respell_rope(json& config) {
  json options = json::object();
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (is_filled_object(config, key)) options = config[key];
  }
  if (!options["rope_theta"].is_null()) config["rope_theta"] = options["rope_theta"];
  if (options["rope_type"].is_null()) options["rope_type"] = options["type"];
  if (options["rope_type"].is_null()) options["rope_type"] = "default";
  options.erase("rope_theta");
  options.erase("type");
  config.erase("rope_parameters");
  config["rope_scaling"] =
      options.size() == 1 && options["rope_type"] == "default" ? json() : options;
}

}  // namespace weft::families
