// Normalises names that users may type in any letter case and with white space around them.
#pragma once

#include <string>
#include <string_view>

namespace weft {

inline std::string_view without_blanks(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  const size_t first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(blanks) + 1 - first);
}

/// Trims white space from both ends and converts ASCII letters to lower case.
inline std::string folded(std::string_view text) {
  std::string result(without_blanks(text));
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return result;
}

}  // namespace weft
