#include "io/utf8.h"

#include <algorithm>

#include "base/error.h"

namespace weft {
namespace {

/// The number of bytes that one U+FFFD replaces: the longest prefix of a valid character.
size_t broken_prefix_size(std::string_view bytes) {
  const size_t full = character_size(bytes[0]);
  for (size_t size = std::min(full - 1, bytes.size()); size > 1; --size) {
    std::string completed(bytes.substr(0, size));
    completed.resize(full, '\x80');
    if (find_invalid_utf8(completed) == std::string::npos) return size;
  }
  return 1;
}

}  // namespace

size_t find_invalid_utf8(std::string_view text) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  for (size_t at = 0; at < text.size();) {
    if (bytes[at] < 0x80) {
      ++at;
      continue;
    }
    utf8proc_int32_t character = 0;
    const auto size =
        utf8proc_iterate(bytes + at, static_cast<utf8proc_ssize_t>(text.size() - at), &character);
    if (size <= 0) return at;
    at += size;
  }
  return std::string_view::npos;
}

std::string as_valid_utf8(std::string_view bytes) {
  std::string text;
  for (size_t at = 0; (at = find_invalid_utf8(bytes)) != bytes.npos;) {
    text.append(bytes.substr(0, at)).append(replacement_character);
    bytes.remove_prefix(at + broken_prefix_size(bytes.substr(at)));
  }
  text += bytes;
  return text;
}

void require_utf8(std::string_view text, const std::string& name, int64_t first_line) {
  const size_t at = find_invalid_utf8(text);
  if (at == std::string_view::npos) return;
  refuse("{}:{}: byte 0x{:02X} is not UTF-8. Save the file as UTF-8 text.", name,
         first_line + std::count(text.begin(), text.begin() + at, '\n'),
         static_cast<unsigned char>(text[at]));
}

}  // namespace weft
