// Typed access to config.json. A bad value is refused with a message that names the field.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "kernels/activation.h"

namespace weft::families {

// These limits are far beyond any real model, and small enough that no product of them overflows.
inline constexpr int64_t max_layers = 4096;
inline constexpr int64_t max_heads = 4096;
inline constexpr int64_t max_head_size = 4096;
inline constexpr int64_t max_experts = 1024;
inline constexpr int64_t max_experts_in_model = int64_t{1} << 16;
inline constexpr int64_t max_classes = int64_t{1} << 16;
inline constexpr int64_t max_width = int64_t{1} << 20;
inline constexpr int64_t max_vocabulary = int64_t{1} << 24;
inline constexpr int64_t max_positions = int64_t{1} << 30;

class Fields {
 public:
  /// `values` and the optional `defaults` are objects that outlive this.
  Fields(const nlohmann::json& values, const nlohmann::json* defaults, std::string prefix = "",
         std::string file = "config.json");

  /// Whether the key has a default, which is how a family says that it has the feature.
  bool declares(const std::string& key) const;
  /// Whether the key or its default is there and not null.
  bool has(const std::string& key) const;
  /// The same keys with their defaults alone.
  Fields defaults() const { return {*defaults_, nullptr, prefix_, file_}; }
  /// The keys whose values are not null.
  std::vector<std::string> keys() const;
  /// Nothing if the key is absent, null or an empty object.
  std::optional<Fields> object(const std::string& key) const;

  int64_t integer(const std::string& key, int64_t least, int64_t most) const;
  int64_t count(const std::string& key, int64_t most) const { return integer(key, 1, most); }
  double number(const std::string& key, double least, double most) const;
  double positive(const std::string& key) const;
  float dropout(const std::string& key) const;
  bool flag(const std::string& key) const;
  /// Whether the family has this flag and it is true. Null counts as false.
  bool is_on(const std::string& key) const { return declares(key) && has(key) && flag(key); }
  /// A positive number, or 0 if the key is null.
  float limit(const std::string& key) const {
    return has(key) ? static_cast<float>(positive(key)) : 0;
  }
  std::string text(const std::string& key) const;
  std::vector<std::string> texts(const std::string& key) const;
  std::vector<int64_t> indices(const std::string& key) const;
  std::vector<float> factors(const std::string& key, int64_t count) const;
  /// The row of the embedding that the key names, or -1 if it is null.
  int64_t token(const std::string& key) const;
  ActivationKind activation(const std::string& key) const;

  /// Refuses unless the count under `key` divides the one under `whole`.
  void require_divisor(const std::string& key, const std::string& whole) const;
  /// Refuses with "KEY is VALUE, but " and the reason.
  [[noreturn]] void reject(const std::string& key, const std::string& reason) const;

 private:
  const nlohmann::json* find(const std::string& key) const;
  const nlohmann::json& at(const std::string& key) const;

  const nlohmann::json* values_;
  const nlohmann::json* defaults_;
  std::string prefix_;
  std::string file_;  ///< For messages.
};

}  // namespace weft::families
