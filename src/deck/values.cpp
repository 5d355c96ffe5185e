#include "deck/values.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <span>

#include "io/text_file.h"

namespace weft {
namespace {

struct Unit {
  std::string_view name;
  double size;
};

// spell() takes the first unit that divides a value, so the largest come first.
constexpr auto byte_units = std::to_array<Unit>({{"TiB", 0x1p40},
                                                 {"TB", 1e12},
                                                 {"GiB", 0x1p30},
                                                 {"GB", 1e9},
                                                 {"MiB", 0x1p20},
                                                 {"MB", 1e6},
                                                 {"KiB", 0x1p10},
                                                 {"kB", 1e3},
                                                 {"B", 1}});
constexpr auto time_units = std::to_array<Unit>({{"d", 86400},
                                                 {"h", 3600},
                                                 {"m", 60},
                                                 {"s", 1},
                                                 {"ms", 1e-3},
                                                 {"day", 86400},
                                                 {"days", 86400},
                                                 {"hour", 3600},
                                                 {"hours", 3600},
                                                 {"min", 60},
                                                 {"minute", 60},
                                                 {"minutes", 60},
                                                 {"sec", 1},
                                                 {"second", 1},
                                                 {"seconds", 1}});

/// Text that was pasted from a web page often contains no-break spaces.
constexpr auto blanks = std::to_array<std::string_view>({" ", "\t", "\r", "\n", "\xC2\xA0"});

/// Above this, a double no longer holds every whole number.
constexpr double largest_exact = 0x1p53;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

/// Removes a leading "+" and the underscores between digits, which from_chars does not accept.
std::string bare_digits(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  std::string digits;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool inner = i > 0 && i + 1 < text.size();
    if (text[i] == '_' && inner && is_digit(text[i - 1]) && is_digit(text[i + 1])) continue;
    digits += text[i];
  }
  return digits;
}

template <class T>
std::optional<T> read_whole_text(std::string_view text) {
  return as_number<T>(bare_digits(text));
}

void refuse_comma(std::string_view text) {
  if (text.find(',') == std::string_view::npos) return;
  refuse("a comma may mark decimals or thousands. Write 0.5, 10000 or 10_000");
}

/// Takes a number and the unit after it off the front of `text`, and gives their product.
std::optional<double> take_quantity(std::string_view& text, std::span<const Unit> units) {
  // No unit starts with an e, so an e is always the number's exponent.
  const size_t digits = std::min(text.find_first_not_of("0123456789._+-eE"), text.size());
  const auto number = read_whole_text<double>(text.substr(0, digits));
  const std::string_view rest = trim(text.substr(digits));
  const size_t letters = std::ranges::find_if_not(rest, is_letter) - rest.begin();
  const std::string name = folded(rest.substr(0, letters));
  const auto unit =
      std::ranges::find(units, name, [](const Unit& known) { return folded(known.name); });
  if (!number || *number < 0 || unit == units.end()) return std::nullopt;
  text = trim(rest.substr(letters));
  return *number * unit->size;
}

/// Requires all of HH:MM:SS, since Slurm reads 4:30 as minutes and seconds, and people as hours
/// and minutes.
std::optional<double> read_clock_time(std::string_view text) {
  if (std::ranges::count(text, ':') != 2) return std::nullopt;
  double seconds = 0;
  for (int field = 0; field < 3; ++field) {
    const size_t colon = std::min(text.find(':'), text.size());
    const auto value = read_whole_text<uint32_t>(text.substr(0, colon));
    if (!value || (field > 0 && *value >= 60)) return std::nullopt;
    seconds = seconds * 60 + *value;
    text.remove_prefix(std::min(colon + 1, text.size()));
  }
  return seconds;
}

std::string spell(double value, std::span<const Unit> units) {
  const auto divides = [&](const Unit& unit) {
    return value != 0 && std::fmod(value, unit.size) == 0;
  };
  const auto found = std::ranges::find_if(units, divides);
  const Unit& unit = found == units.end() ? units.back() : *found;
  return fmt::format("{}{}", value / unit.size, unit.name);
}

bool is_quote(char c) { return c == '"' || c == '\''; }

/// A # or ; starts a comment only after white space, so that "run#2" stays whole.
size_t find_comment(std::string_view text) {
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '#' && text[i] != ';') continue;
    const auto comes_before = [&](auto blank) { return text.substr(0, i).ends_with(blank); };
    if (i == 0 || std::ranges::any_of(blanks, comes_before)) return i;
  }
  return text.size();
}

}  // namespace

std::string_view trim(std::string_view text) {
  for (size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view blank : blanks) {
      if (text.starts_with(blank)) text.remove_prefix(blank.size());
      if (text.ends_with(blank)) text.remove_suffix(blank.size());
    }
  }
  return text;
}

int64_t parse_count(std::string_view text) {
  if (const auto count = read_whole_text<int64_t>(text)) return *count;
  refuse_comma(text);
  const auto number = read_whole_text<double>(text);
  if (!number || *number != std::floor(*number)) {
    refuse("expected a whole number, such as 10000, 10_000 or 1e4");
  }
  if (text.ends_with(".000")) refuse("the point may mark decimals or thousands. Leave it out");
  if (std::abs(*number) > largest_exact) refuse("the number is too large");
  return static_cast<int64_t>(*number);
}

double parse_number(std::string_view text) {
  refuse_comma(text);
  const auto number = read_whole_text<double>(text);
  if (!number || !std::isfinite(*number)) refuse("expected a number, such as 0.5 or 3e-4");
  return *number == 0 ? 0 : *number;  // Never -0, which would be spelt differently.
}

bool parse_switch(std::string_view text) {
  const std::string word = folded(text);
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  refuse("expected true or false");
}

int64_t parse_bytes(std::string_view text) {
  refuse_comma(text);
  const bool plain = read_whole_text<double>(text).has_value();
  const std::optional<double> bytes =
      plain ? static_cast<double>(parse_count(text)) : take_quantity(text, byte_units);
  if (!bytes || *bytes < 0 || !(plain || text.empty())) {
    refuse("expected a size, such as 512MiB (powers of 1024) or 5GB (powers of 1000)");
  }
  if (*bytes > largest_exact) refuse("the size is too large");
  return std::llround(*bytes);
}

double parse_seconds(std::string_view text) {
  refuse_comma(text);
  if (const auto seconds = read_clock_time(text)) return *seconds;
  double seconds = 0;
  do {
    const auto part = take_quantity(text, time_units);
    if (!part) refuse("expected a time with a unit, such as 90s, 15m, 1h30m or 04:00:00");
    seconds += *part;
  } while (!text.empty());
  constexpr double ten_years = 3650 * 86400.0;
  if (seconds > ten_years) refuse("the time is longer than ten years");
  return seconds;
}

size_t choose(std::string_view word, const std::vector<std::string>& choices) {
  const auto found = std::ranges::find(choices, folded(word));
  if (found == choices.end()) refuse("expected one of: {}", fmt::join(choices, ", "));
  return found - choices.begin();
}

std::string spell_bytes(int64_t bytes) { return spell(static_cast<double>(bytes), byte_units); }

std::string spell_seconds(double seconds) { return spell(seconds, std::span(time_units).first(4)); }

std::string quote_value(std::string_view value) {
  const bool plain = trim(value) == value && value.find_first_of("#;") == std::string_view::npos &&
                     (value.empty() || !is_quote(value.front()));
  if (plain) return std::string(value);
  std::string quoted = "\"";
  for (const char c : value) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

std::string unquote_value(std::string_view text) {
  const std::string_view value = trim(text);
  for (const std::string_view curly : {"“", "‘", "„"}) {
    if (value.starts_with(curly)) refuse("these quotes are typographic. Use \" or none");
  }
  if (value.empty() || !is_quote(value.front())) {
    return std::string(trim(text.substr(0, find_comment(text))));
  }
  const char quote = value.front();
  std::string inside;
  for (size_t i = 1; i < value.size(); ++i) {
    if (value[i] == quote && i + 1 < value.size() && value[i + 1] == quote) {
      ++i;
    } else if (value[i] == quote) {
      const std::string_view rest = trim(value.substr(i + 1));
      if (rest.empty() || rest.front() == '#' || rest.front() == ';') return inside;
      refuse("text follows the closing quote. Quote the whole value, and give one value a line");
    }
    inside += value[i];
  }
  refuse("the quote is not closed");
}

}  // namespace weft
