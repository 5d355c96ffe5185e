#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace weft::tokenizing {

/// Where a text lies in its document, which decides whether the tokenizer puts a space before it.
enum class Place {
  start,
  inside,     ///< After an added token or another word.
  continued,  ///< It continues text that was encoded by another call.
};

class Normalizer {
 public:
  Normalizer() = default;
  explicit Normalizer(const nlohmann::json& spec);

  bool changes_text() const { return !steps_.empty(); }
  std::string apply(std::string_view text, Place place) const;

 private:
  void add_step(const nlohmann::json& spec, const std::string& type);

  std::vector<std::function<std::string(std::string_view, Place)>> steps_;
};

}  // namespace weft::tokenizing
