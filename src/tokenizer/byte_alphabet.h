// Byte-level vocabularies write each byte as one printable character.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "io/utf8.h"

namespace weft::tokenizing {

constexpr std::array<char32_t, 256> byte_alphabet = [] {
  std::array<char32_t, 256> alphabet{};
  char32_t spare = 0x100;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte >= 0x21 && byte <= 0x7E) || (byte >= 0xA1 && byte != 0xAD);
    alphabet[byte] = printable ? byte : spare++;
  }
  return alphabet;
}();

inline std::string spell_bytes(std::string_view bytes) {
  std::string token;
  for (unsigned char byte : bytes) append_character(byte_alphabet[byte], token);
  return token;
}

/// The inverse of spell_bytes(). It returns nothing for a character outside the alphabet.
inline std::optional<std::string> spelt_bytes(std::string_view token) {
  std::string bytes;
  for (size_t at = 0; at < token.size();) {
    const auto* letter =
        std::find(byte_alphabet.begin(), byte_alphabet.end(), next_character(token, at));
    if (letter == byte_alphabet.end()) return {};
    bytes += static_cast<char>(letter - byte_alphabet.begin());
  }
  return bytes;
}

}  // namespace weft::tokenizing
