#include "io/log.h"

#include <fmt/format.h>

#include "io/utf8.h"

namespace weft {
namespace {

/// Beyond ASCII these are the C1 controls, the line separators and the marks that reorder text.
bool steers_terminal(char32_t character) {
  if (character < 0x20) return character != '\n' && character != '\t';
  return (character >= 0x7F && character < 0xA0) || (character >= 0x2028 && character <= 0x202E) ||
         (character >= 0x2066 && character <= 0x2069);
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    std::string_view bytes = text.substr(0, character_size(text[0]));
    const bool is_valid = find_invalid_utf8(bytes) == bytes.npos;
    if (!is_valid) bytes = text.substr(0, 1);
    if (size_t at = 0; is_valid && !steers_terminal(next_character(bytes, at))) {
      result += bytes;
    } else {
      for (const char byte : bytes) result += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
    }
    text.remove_prefix(bytes.size());
  }
  return result;
}

void log_line(std::FILE* out, std::string_view text) {
  std::string line;
  for (const char character : escaped(text)) {
    if (line.ends_with('\n') && character != ' ') line += "  ";
    line += character;
  }
  std::fputs((line + '\n').c_str(), out);
  std::fflush(out);
}

}  // namespace weft
