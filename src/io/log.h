// Names, labels and paths come from users' files and may hold control characters, so every log
// line, note and error message is written through these functions.
#pragma once

#include <cstdio>
#include <string>
#include <string_view>

namespace weft {

/// Spells out control characters and bytes that are not UTF-8, as in `\x1b`, so that they cannot
/// steer a terminal. Line breaks and tabs stay.
std::string escaped(std::string_view text);

/// Writes `text` escaped, and ends the line. Any further lines of it are indented, so that they
/// cannot pass for messages of their own. A log that cannot be written is no error.
void log_line(std::FILE* out, std::string_view text);

}  // namespace weft
