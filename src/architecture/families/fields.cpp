#include "architecture/families/fields.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

namespace weft::families {

using nlohmann::json;

namespace {

/// False for a NaN too.
bool is_within(const json& value, double least, double most) {
  return value.is_number() && value.get<double>() >= least && value.get<double>() <= most;
}

}  // namespace

Fields::Fields(const json& values, const json* defaults, std::string prefix, std::string file)
    : values_(&values), defaults_(defaults), prefix_(std::move(prefix)), file_(std::move(file)) {}

const json* Fields::find(const std::string& key) const {
  for (const json* object : {values_, defaults_}) {
    if (object != nullptr && object->contains(key)) return &object->at(key);
  }
  return nullptr;
}

const json& Fields::at(const std::string& key) const {
  const json* value = find(key);
  if (value == nullptr) {
    refuse("config.json lacks {0}{1}. Add it there, or with model.set={0}{1}=VALUE.", prefix_, key);
  }
  return *value;
}

void Fields::reject(const std::string& key, const std::string& reason) const {
  constexpr size_t longest = 80;
  std::string value = at(key).dump(-1, ' ', true, json::error_handler_t::replace);
  if (value.size() > longest) value = value.substr(0, longest) + "...";
  refuse("{}: {}{:.100} is {}, but {}.", file_, prefix_, key, value, reason);
}

bool Fields::declares(const std::string& key) const {
  return defaults_ != nullptr && defaults_->contains(key);
}

bool Fields::has(const std::string& key) const {
  const json* value = find(key);
  return value != nullptr && !value->is_null();
}

std::vector<std::string> Fields::keys() const {
  std::vector<std::string> keys;
  for (const auto& item : values_->items()) {
    if (!item.value().is_null()) keys.push_back(item.key());
  }
  return keys;
}

std::optional<Fields> Fields::object(const std::string& key) const {
  if (!has(key)) return std::nullopt;
  if (!at(key).is_object()) reject(key, "must be an object or null");
  if (at(key).empty()) return std::nullopt;
  return Fields(at(key), nullptr, prefix_ + key + ".", file_);
}

int64_t Fields::integer(const std::string& key, int64_t least, int64_t most) const {
  const json& value = at(key);
  const bool fits = value.is_number_unsigned() ? std::in_range<int64_t>(value.get<uint64_t>())
                                               : value.is_number_integer();
  if (!fits || value.get<int64_t>() < least || value.get<int64_t>() > most) {
    reject(key, fmt::format("must be a whole number from {} to {}", least, most));
  }
  return value.get<int64_t>();
}

double Fields::number(const std::string& key, double least, double most) const {
  if (!is_within(at(key), least, most)) {
    reject(key, fmt::format("must be a number from {} to {}", least, most));
  }
  return at(key).get<double>();
}

double Fields::positive(const std::string& key) const {
  if (!is_within(at(key), std::numeric_limits<float>::min(), std::numeric_limits<float>::max())) {
    reject(key, "must be a positive number that fp32 can hold");
  }
  return at(key).get<double>();
}

float Fields::dropout(const std::string& key) const {
  const auto rate = static_cast<float>(number(key, 0, 1));
  if (rate == 1) reject(key, "must be below 1");
  return rate;
}

bool Fields::flag(const std::string& key) const {
  if (!at(key).is_boolean()) reject(key, "must be true or false");
  return at(key).get<bool>();
}

std::string Fields::text(const std::string& key) const {
  if (!at(key).is_string()) reject(key, "must be a string");
  return at(key).get<std::string>();
}

std::vector<std::string> Fields::texts(const std::string& key) const {
  const json& list = at(key);
  const auto is_string = [](const json& item) { return item.is_string(); };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_string)) {
    reject(key, "must be a list of strings");
  }
  return list.get<std::vector<std::string>>();
}

std::vector<int64_t> Fields::indices(const std::string& key) const {
  const json& list = at(key);
  const auto is_index = [](const json& item) { return item.is_number_integer() && item >= 0; };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_index)) {
    reject(key, "must be a list of whole numbers from 0");
  }
  return list.get<std::vector<int64_t>>();
}

std::vector<float> Fields::factors(const std::string& key, int64_t count) const {
  const json& list = at(key);
  const auto is_factor = [](const json& item) { return is_within(item, 1e-9, 1e9); };
  if (!list.is_array() || std::ssize(list) != count ||
      !std::all_of(list.begin(), list.end(), is_factor)) {
    reject(key, fmt::format("must be a list of {} positive numbers", count));
  }
  return list.get<std::vector<float>>();
}

int64_t Fields::token(const std::string& key) const {
  if (!has(key)) return -1;
  // As in PyTorch, a negative index counts from the end.
  const int64_t rows = count("vocab_size", max_vocabulary);
  return (integer(key, -rows, rows - 1) + rows) % rows;
}

ActivationKind Fields::activation(const std::string& key) const {
  using enum ActivationKind;
  constexpr std::pair<std::string_view, ActivationKind> kinds[] = {{"silu", silu},
                                                                   {"swish", silu},
                                                                   {"relu", relu},
                                                                   {"gelu", gelu_erf},
                                                                   {"gelu_python", gelu_erf},
                                                                   {"gelu_new", gelu_tanh},
                                                                   {"gelu_fast", gelu_tanh},
                                                                   {"gelu_accurate", gelu_tanh},
                                                                   {"gelu_pytorch_tanh", gelu_tanh},
                                                                   {"gelu_python_tanh", gelu_tanh}};
  const std::string wanted = text(key);
  for (const auto& [name, kind] : kinds) {
    if (name == wanted) return kind;
  }
  reject(key, "weft has only silu, relu, gelu and gelu_new");
}

void Fields::require_divisor(const std::string& key, const std::string& whole) const {
  const int64_t total = count(whole, max_width);
  if (total % count(key, max_width) != 0) {
    reject(key, fmt::format("must divide {}, which is {}", whole, total));
  }
}

}  // namespace weft::families
