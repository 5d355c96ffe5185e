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
  using Step = std::function<std::string(std::string_view text, Place place)>;

  Normalizer() = default;
  explicit Normalizer(const nlohmann::json& spec);

  bool changes_text() const { return !steps_.empty(); }
  std::string apply(std::string_view text, Place place) const;

 private:
  std::vector<Step> steps_;
};

}  // namespace weft::tokenizing
