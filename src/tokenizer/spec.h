// Helpers that read tokenizer.json. Tokenizer's constructor adds the file's name to their errors.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "base/counts.h"

namespace weft::tokenizing {

using Json = nlohmann::json;

constexpr int32_t max_token_id = (1 << 24) - 1;

inline bool has(const Json& spec, const char* key) {
  return spec.contains(key) && !spec.at(key).is_null();
}

template <class T>
T value_or(const Json& spec, const char* key, T absent) {
  return has(spec, key) ? spec.at(key).get<T>() : std::move(absent);
}

inline int32_t token_id(const Json& value) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > max_token_id) {
    refuse("{} is no token id; they run from 0 to {}", value.dump(), max_token_id);
  }
  return value.get<int32_t>();
}

/// Calls visit(step, its type) for `spec`, or for each step of it if it is a Sequence.
template <class Visit>
void for_each_step(const Json& spec, const char* list_key, const Visit& visit) {
  if (spec.is_null()) return;
  const auto type = spec.at("type").get<std::string>();
  if (type != "Sequence") return visit(spec, type);
  for (const Json& step : spec.at(list_key)) for_each_step(step, list_key, visit);
}

[[noreturn]] inline void refuse_component(std::string_view kind, std::string_view name) {
  refuse(
      "the {} {} is not supported. Make Megatron token files with the tokenizers library, and "
      "train on those.",
      kind, name);
}

}  // namespace weft::tokenizing
