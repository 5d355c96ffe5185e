// Values as people type them, and the one spelling in which weft writes each back.
// A parser refuses with the cause alone; its caller says where the text stood.
#pragma once

#include <string>
#include <string_view>

#include "base/counts.h"
#include "base/words.h"

namespace weft {

/// "10000", "10_000" or "1e4".
int64_t parse_count(std::string_view text);
/// Finite.
double parse_number(std::string_view text);
/// true, yes, on or 1; false, no, off or 0.
bool parse_switch(std::string_view text);
/// "512MiB", "5 GB", or a plain count of bytes.
int64_t parse_bytes(std::string_view text);
/// "90s", "15m", "1h 30m", "2d" or "04:00:00".
double parse_seconds(std::string_view text);

/// Exact, in the largest unit that divides the value.
std::string spell_bytes(int64_t bytes);
std::string spell_seconds(double seconds);

/// In quotes if a deck would otherwise read it as something else.
std::string quote_value(std::string_view value);
/// Undoes quote_value, and drops a trailing comment. `text` is all that follows a line's "=".
std::string unquote_value(std::string_view text);

/// Without blanks at the ends, no-break spaces included.
std::string_view trim(std::string_view text);

}  // namespace weft
