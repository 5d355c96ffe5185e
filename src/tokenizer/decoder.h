#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace weft::tokenizing {

/// Turns the tokens' spellings back into text.
class Decoder {
 public:
  using Tokens = std::vector<std::string>;

  Decoder() = default;
  explicit Decoder(const nlohmann::json& spec);

  std::string apply(Tokens tokens) const;

 private:
  std::vector<std::function<void(Tokens&)>> steps_;
};

}  // namespace weft::tokenizing
