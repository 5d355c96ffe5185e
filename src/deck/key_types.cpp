#include "deck/key_types.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "deck/values.h"
#include "io/anchor_path.h"

namespace weft {

namespace fs = std::filesystem;

namespace key_types {
namespace {

Type<double> number(bool (*allowed)(double), const char* range) {
  return {"NUMBER",
          [=](std::string_view text, const fs::path&) {
            const double value = parse_number(text);
            if (!allowed(value)) refuse("it must be {}", range);
            return value;
          },
          [](double value) { return fmt::format("{}", value); }};
}

std::string as_it_is(const std::string& text) { return text; }

}  // namespace

Type<int64_t> count(int64_t least, int64_t most) {
  return {"COUNT",
          [=](std::string_view text, const fs::path&) {
            const int64_t value = parse_count(text);
            if (value < least) refuse("it must be at least {}", least);
            if (value > most) refuse("it must be at most {}", most);
            return value;
          },
          [=](int64_t value) { return value < least ? "" : std::to_string(value); }};
}

Type<int> small_count(int least, int most) {
  const Type<int64_t> wide = count(least, most);
  return {wide.value_name, wide.parse, wide.spell};
}

Type<double> non_negative() {
  return number([](double value) { return value >= 0; }, "0 or more");
}

Type<double> positive() {
  return number([](double value) { return value > 0; }, "above 0");
}

Type<double> at_least_one() {
  return number([](double value) { return value >= 1; }, "at least 1");
}

Type<double> below_one() {
  return number([](double value) { return value >= 0 && value < 1; }, "0 or more, and below 1");
}

Type<double> fraction() {
  return number([](double value) { return value > 0 && value <= 1; }, "above 0, and at most 1");
}

Type<bool> on_or_off() {
  return {"WORD",
          [](std::string_view text, const fs::path&) { return parse_switch(text); },
          [](bool value) { return value ? "true" : "false"; },
          {"true", "false"}};
}

Type<int64_t> byte_size(int64_t least) {
  return {"SIZE",
          [=](std::string_view text, const fs::path&) {
            const int64_t bytes = parse_bytes(text);
            if (bytes < least) refuse("it must be at least {}", spell_bytes(least));
            return bytes;
          },
          spell_bytes};
}

Type<double> duration() {
  return {"TIME",
          [](std::string_view text, const fs::path&) {
            const double seconds = parse_seconds(text);
            if (seconds == 0) refuse("it must be above 0");
            return seconds;
          },
          spell_seconds};
}

Type<std::string> text() {
  return {"TEXT", [](std::string_view text, const fs::path&) { return std::string(text); },
          as_it_is};
}

Type<fs::path> path() {
  return {"PATH", anchor_path, [](const fs::path& value) { return value.string(); }};
}

Type<std::string> config_override() {
  return {"KEY=VALUE",
          [](std::string_view text, const fs::path&) {
            const size_t equals = text.find('=');
            const std::string_view key = trim(text.substr(0, equals));
            if (equals == std::string_view::npos || key.empty()) {
              refuse("expected KEY=VALUE, such as num_hidden_layers=4");
            }
            return fmt::format("{}={}", key, trim(text.substr(equals + 1)));
          },
          as_it_is};
}

Type<std::string> data_source() { return {"PATH", anchor_source, as_it_is}; }

Type<std::string> tokenizer_source() {
  return {"PATH",
          [](std::string_view text, const fs::path& base) {
            return folded(text) == "bytes" ? "bytes" : anchor_path(text, base).string();
          },
          as_it_is,
          {"bytes"}};
}

Type<StepRange> step_range() {
  return {"A-B",
          [](std::string_view text, const fs::path&) {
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

Type<std::optional<int64_t>> chunk_size() {
  const auto size = optional(byte_size(4), "auto");
  return {size.value_name,
          [=](std::string_view text, const fs::path& base) {
            return folded(text) == "off" ? std::optional<int64_t>(0) : size.parse(text, base);
          },
          [=](std::optional<int64_t> bytes) { return bytes == 0 ? "off" : size.spell(bytes); },
          {"auto", "off"}};
}

size_t choose(std::string_view word, const std::vector<std::string>& choices) {
  const auto found = std::ranges::find(choices, folded(word));
  if (found != choices.end()) return found - choices.begin();
  refuse("expected one of: {}", fmt::join(choices, ", "));
}

}  // namespace key_types
}  // namespace weft
