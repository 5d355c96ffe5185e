// The post-processor: the special tokens that surround the ids of one text or of a pair.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "base/counts.h"

namespace weft::tokenizing {

struct TemplateItem {
  enum Kind { special, first_text, second_text };

  Kind kind = special;
  int32_t type = 0;
  int32_t id = 0;  ///< Used only for a special token.
};

struct Templates {
  Templates() = default;
  explicit Templates(const nlohmann::json& spec);

  std::vector<TemplateItem> single = {{TemplateItem::first_text}};
  std::vector<TemplateItem> pair = {{TemplateItem::first_text}, {TemplateItem::second_text, 1}};
  /// The special tokens of `single`, on either side of the text.
  std::vector<int32_t> before;
  std::vector<int32_t> after;
};

}  // namespace weft::tokenizing
