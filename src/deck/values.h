// Parses values as people type them, and writes each back in one canonical spelling.
// A parser's error names only the cause, and its caller adds the file and line.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/counts.h"
#include "base/words.h"

namespace weft {

/// "10000", "10_000" or "1e4".
int64_t parse_count(std::string_view text);
/// Refuses infinities and NaN.
double parse_number(std::string_view text);
/// true, yes, on or 1; false, no, off or 0.
bool parse_switch(std::string_view text);
/// "512MiB", "5 GB", or a plain count of bytes.
int64_t parse_bytes(std::string_view text);
/// "90s", "15m", "1h 30m", "2d" or "04:00:00".
double parse_seconds(std::string_view text);

/// Returns the index of `word` among `choices`, in any letter case.
size_t choose(std::string_view word, const std::vector<std::string>& choices);

/// These write a value exactly, in the largest unit that divides it.
std::string spell_bytes(int64_t bytes);
std::string spell_seconds(double seconds);

/// Adds quotes if a deck would otherwise read the value as something else.
std::string quote_value(std::string_view value);
/// Undoes quote_value, and drops a trailing comment. `text` is all that follows a line's "=".
std::string unquote_value(std::string_view text);

/// Removes white space from both ends, including no-break spaces.
std::string_view trim(std::string_view text);

}  // namespace weft
