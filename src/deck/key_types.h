// The kinds of value that a key can have, for the table in keys.cpp.
#pragma once

#include <fmt/format.h>

#include <algorithm>

#include "data/row.h"
#include "deck/keys.h"
#include "deck/values.h"
#include "io/anchor_path.h"

namespace weft::key_types {

template <class T>
struct Type {
  std::string value_name;
  std::function<T(std::string_view text, const std::filesystem::path& base)> parse;
  std::function<std::string(const T&)> spell;  ///< Returns "" for an unset value.
  std::vector<std::string> choices;
};

template <class T>
Type<T> one_of(const std::vector<std::string>& names, const std::vector<T>& values) {
  return {
      "WORD", [=](std::string_view word, const auto&) { return values[choose(word, names)]; },
      [=](const T& value) { return names.at(std::ranges::find(values, value) - values.begin()); },
      names};
}

/// Makes a type optional. If `word` is given, such as "auto", it is how a deck writes nullopt.
template <class T>
Type<std::optional<T>> optional(const Type<T>& type, const std::string& word = "") {
  return {type.value_name,
          [=](std::string_view text, const auto& base) {
            return folded(text) == word ? std::nullopt : std::optional(type.parse(text, base));
          },
          [=](const std::optional<T>& value) { return value ? type.spell(*value) : word; },
          word.empty() ? type.choices : std::vector{word}};
}

/// A field whose default lies below `least` counts as unset while it has that default.
inline Type<int64_t> count(int64_t least, int64_t most = int64_t{1} << 40) {
  return {"COUNT",
          [=](std::string_view text, const auto&) {
            const int64_t value = parse_count(text);
            if (value < least) refuse("it must be at least {}", least);
            if (value > most) refuse("it must be at most {}", most);
            return value;
          },
          [=](int64_t value) { return value < least ? "" : std::to_string(value); }};
}

inline Type<int> small_count(int least, int most) {
  const Type<int64_t> wide = count(least, most);
  return {wide.value_name, wide.parse, wide.spell};
}

template <class Allowed>
Type<double> number(Allowed allowed, const char* range) {
  return {"NUMBER",
          [=](std::string_view text, const auto&) {
            const double value = parse_number(text);
            if (!allowed(value)) refuse("it must be {}", range);
            return value;
          },
          [](double value) { return fmt::format("{}", value); }};
}

inline Type<double> non_negative() {
  return number([](double value) { return value >= 0; }, "0 or more");
}

inline Type<double> positive() {
  return number([](double value) { return value > 0; }, "above 0");
}

inline Type<double> below_one() {
  return number([](double value) { return value >= 0 && value < 1; }, "0 or more, and below 1");
}

inline Type<bool> on_or_off() {
  return {"WORD",
          [](std::string_view text, const auto&) { return parse_switch(text); },
          [](bool value) { return value ? "true" : "false"; },
          {"true", "false"}};
}

inline Type<int64_t> byte_size(int64_t least) {
  return {"SIZE",
          [=](std::string_view text, const auto&) {
            const int64_t bytes = parse_bytes(text);
            if (bytes < least) refuse("it must be at least {}", spell_bytes(least));
            return bytes;
          },
          spell_bytes};
}

inline Type<double> duration() {
  return {"TIME",
          [](std::string_view text, const auto&) {
            const double seconds = parse_seconds(text);
            if (seconds == 0) refuse("it must be above 0");
            return seconds;
          },
          spell_seconds};
}

inline Type<std::string> text() {
  return {"TEXT", [](std::string_view text, const auto&) { return std::string(text); },
          std::identity()};
}

inline Type<std::filesystem::path> path() {
  return {"PATH", anchor_path, &std::filesystem::path::native};
}

inline Type<std::string> config_override() {
  return {"KEY=VALUE",
          [](std::string_view text, const auto&) {
            const size_t equals = text.find('=');
            const std::string_view key = trim(text.substr(0, equals));
            if (equals == std::string_view::npos || key.empty()) {
              refuse("expected KEY=VALUE, such as num_hidden_layers=4");
            }
            return fmt::format("{}={}", key, trim(text.substr(equals + 1)));
          },
          std::identity()};
}

inline Type<std::string> data_source() { return {"PATH", anchor_source, std::identity()}; }

inline Type<std::string> field_entry() {
  return {"ROLE=NAME", [](std::string_view text, const auto&) { return check_field_entry(text); },
          std::identity()};
}

inline Type<std::string> tokenizer_source() {
  return {"PATH",
          [](std::string_view text, const auto& base) {
            return folded(text) == "bytes" ? "bytes" : anchor_path(text, base).string();
          },
          std::identity(),
          {"bytes"}};
}

inline Type<StepRange> step_range() {
  return {"A-B",
          [](std::string_view text, const auto&) {
            const size_t dash = text.find('-');
            const auto step = [](std::string_view part) { return count(1).parse(trim(part), {}); };
            const int64_t first = step(text.substr(0, dash));
            const int64_t last = dash == text.npos ? first : step(text.substr(dash + 1));
            if (last < first) refuse("the range ends before it begins");
            return StepRange{first, last};
          },
          [](StepRange range) {
            return range == StepRange{} ? "" : fmt::format("{}-{}", range.first, range.last);
          }};
}

inline Type<BatchRamp> batch_ramp() {
  return {"START:STEPS",
          [](std::string_view text, const auto& base) {
            const size_t colon = text.find(':');
            if (colon == text.npos) refuse("expected START:STEPS, such as 64:1000");
            return BatchRamp{
                count(1, 1 << 30).parse(trim(text.substr(0, colon)), base),
                count(1, BatchRamp::most_steps).parse(trim(text.substr(colon + 1)), base)};
          },
          [](const BatchRamp& ramp) {
            return ramp.steps == 0 ? "" : fmt::format("{}:{}", ramp.start, ramp.steps);
          }};
}

inline Type<StepSpan> step_span(int64_t least) {
  return {"COUNT|PERCENT",
          [=](std::string_view text, const auto& base) {
            if (!text.ends_with('%')) return StepSpan{.steps = count(least).parse(text, base)};
            const double percent = parse_number(trim(text.substr(0, text.size() - 1)));
            if (percent < 0 || percent > 100) refuse("a share must be from 0% to 100%");
            if (percent == 0 && least > 0) refuse("it must be above 0%");
            return StepSpan{.percent = percent};
          },
          [=](const StepSpan& span) {
            return span.percent > 0 ? fmt::format("{}%", span.percent)
                                    : count(least).spell(span.steps);
          }};
}

inline Type<std::optional<int64_t>> chunk_size() {
  const auto size = optional(byte_size(4), "auto");
  return {size.value_name,
          [=](std::string_view text, const auto& base) {
            return folded(text) == "off" ? std::optional<int64_t>(0) : size.parse(text, base);
          },
          [=](std::optional<int64_t> bytes) { return bytes == 0 ? "off" : size.spell(bytes); },
          {"auto", "off"}};
}

}  // namespace weft::key_types
