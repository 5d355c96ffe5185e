#include "model/families/spelling.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <nlohmann/json.hpp>

namespace weft::families {
namespace {

using nlohmann::json;

std::string lower_without_blanks(std::string text) {
  std::erase(text, ' ');
  std::transform(text.begin(), text.end(), text.begin(),
                 [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

void respell(json& value, const json& default_value) {
  constexpr size_t longest_number = 32;
  constexpr double exact_integers = 0x1p53;
  if (default_value.is_string()) return;
  if (value.is_string() && value.get_ref<std::string&>().size() <= longest_number) {
    const json unquoted = json::parse(value.get_ref<std::string&>(), nullptr, false);
    if (unquoted.is_number() || unquoted.is_boolean()) value = unquoted;
  }
  if (!value.is_number_float() || default_value.is_number_float()) return;
  const auto number = value.get<double>();
  if (std::abs(number) < exact_integers && number == std::trunc(number)) {
    value = static_cast<int64_t>(number);
  }
}

}  // namespace

json respelt(const json& config, const Family& family) {
  const json defaults = defaults_of(family);
  json values = without_aliases(config, family);
  for (auto& [key, value] : values.get_ref<json::object_t&>()) {
    if (defaults.contains(key)) {
      respell(value, defaults[key]);
      continue;
    }
    const std::string meant = lower_without_blanks(key);
    const auto is_meant = [&](const Alias& names) { return names.alias == meant; };
    if (defaults.contains(meant) || std::ranges::any_of(family.aliases, is_meant)) {
      refuse("config.json: transformers would ignore \"{:.100}\". Spell it {}.", key, meant);
    }
  }
  return values;
}

}  // namespace weft::families
