// Sizes, counts and times, rounded for people to read.
#pragma once

#include <array>
#include <cmath>
#include <string>

#include "base/counts.h"

namespace weft {

/// Three significant digits of a value below 1024, without an exponent: "1.50", "15.0", "150".
inline std::string format_three_digits(double value) {
  const double size = std::abs(value);
  return fmt::format("{:.{}f}", value, size < 9.995 ? 2 : size < 99.95 ? 1 : 0);
}

/// Formats a size, such as "512 B" or "1.50 GiB".
inline std::string format_bytes(int64_t bytes) {
  constexpr std::array units = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; std::abs(value) >= 1023.5; ++unit) value /= 1024;
  if (unit == 0) return fmt::format("{} B", bytes);
  return fmt::format("{} {}", format_three_digits(value), units[unit]);
}

/// Formats a rounded count, such as "950", "12.3k", "124M" or "8.03B".
inline std::string format_count(double count) {
  constexpr std::array units = {"", "k", "M", "B", "T"};
  size_t unit = 0;
  for (; std::abs(count) >= 999.5 && unit + 1 < units.size(); ++unit) count /= 1000;
  if (unit == 0 && count == std::floor(count)) return fmt::format("{:.0f}", count);
  return format_three_digits(count) + units[unit];
}

inline std::string format_count(int64_t count) { return format_count(static_cast<double>(count)); }

/// Formats an exact count, such as "1 rank" or "50,257 tokens". The noun's plural must add an s.
inline std::string format_count(int64_t count, std::string_view noun) {
  std::string digits = std::to_string(count);
  const int first_digit = count < 0 ? 1 : 0;
  for (auto at = std::ssize(digits) - 3; at > first_digit; at -= 3) digits.insert(at, 1, ',');
  return fmt::format("{} {}{}", digits, noun, count == 1 ? "" : "s");
}

/// Formats a duration, such as "35.0 ms", "4.20 s", "3m 07s", "2h 05m" or "3d 04h".
inline std::string format_duration(double seconds) {
  if (seconds < 0.9995) return format_three_digits(seconds * 1000) + " ms";
  if (seconds < 59.95) return format_three_digits(seconds) + " s";
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}m {:02}s", whole / 60, whole % 60);
  if (whole < 86400) return fmt::format("{}h {:02}m", whole / 3600, whole / 60 % 60);
  return fmt::format("{}d {:02}h", whole / 86400, whole / 3600 % 24);
}

}  // namespace weft
