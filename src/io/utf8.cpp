#include "io/utf8.h"

#include <algorithm>

#include "base/error.h"

namespace weft {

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

void require_utf8(std::string_view text, const std::string& name, int64_t first_line) {
  const size_t at = find_invalid_utf8(text);
  if (at == std::string_view::npos) return;
  refuse("{}:{}: byte 0x{:02X} is not UTF-8. Save the file as UTF-8 text.", name,
         first_line + std::count(text.begin(), text.begin() + at, '\n'),
         static_cast<unsigned char>(text[at]));
}

}  // namespace weft
