// Checking UTF-8, and stepping through it once it is known to be valid.
#pragma once

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace weft {

constexpr std::string_view replacement_character = "\xEF\xBF\xBD";

/// The offset of the first byte that is not part of valid UTF-8, or npos.
size_t find_invalid_utf8(std::string_view text);

/// The text with U+FFFD in place of what is not UTF-8.
std::string as_valid_utf8(std::string_view bytes);

/// Refuses text that is not UTF-8, naming the file and the line.
void require_utf8(std::string_view text, const std::string& name, int64_t first_line);

inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

inline size_t character_size(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  return byte < 0xC0 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

/// Decodes the character at `at`, and advances `at` past it.
inline char32_t next_character(std::string_view text, size_t& at) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(&text[at]);
  utf8proc_int32_t character = *bytes;
  at += character < 0x80 ? 1 : std::max<int64_t>(utf8proc_iterate(bytes, -1, &character), 1);
  return static_cast<char32_t>(character);
}

/// The start of the character that holds byte `at`.
inline size_t character_start(std::string_view text, size_t at) {
  while (at > 0 && at < text.size() && is_continuation(text[at])) --at;
  return at;
}

inline void append_character(char32_t character, std::string& out) {
  if (character < 0x80) return out.push_back(static_cast<char>(character));
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(character), bytes.data());
  out.append(bytes.begin(), bytes.begin() + size);
}

}  // namespace weft
