// Character classes and normal forms, as the tokenizers library has them.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "tokenizer/unicode_tables.h"

namespace weft::unicode {

/// The row of a sorted table that holds the character, or null.
template <class Row, size_t Size>
const Row* find(const Row (&table)[Size], char32_t character) {
  const Row* row = std::partition_point(table, table + Size,
                                        [&](const Row& other) { return other.last < character; });
  return row != table + Size && row->first <= character ? row : nullptr;
}

inline bool is_space(char32_t c) {
  if (c < 0x80) return c == ' ' || (c >= '\t' && c <= '\r');
  return c == 0x85 || c == 0xA0 || c == 0x1680 || (c >= 0x2000 && c <= 0x200A) || c == 0x2028 ||
         c == 0x2029 || c == 0x202F || c == 0x205F || c == 0x3000;
}

struct NormalForm {
  bool compose = false;
  bool compatible = false;
};

std::string normalize(std::string_view text, NormalForm form);
/// Converts each character on its own, so a final sigma gets no special form.
std::string to_lower_case(std::string_view text);

}  // namespace weft::unicode
