// The kinds of value that a key can have, for the table in keys.cpp.
#pragma once

#include <algorithm>

#include "base/words.h"
#include "deck/keys.h"

namespace weft::key_types {

template <class T>
struct Type {
  std::string value_name;
  std::function<T(std::string_view text, const std::filesystem::path& base)> parse;
  std::function<std::string(const T&)> spell;  ///< Returns "" for an unset value.
  std::vector<std::string> choices;
};

/// A field whose default lies below `least` counts as unset while it has that default.
Type<int64_t> count(int64_t least, int64_t most = int64_t{1} << 40);
Type<int> small_count(int least, int most);
Type<double> non_negative();
Type<double> positive();
Type<double> at_least_one();
Type<double> below_one();
Type<double> fraction();
Type<bool> on_or_off();
Type<int64_t> byte_size(int64_t least);
Type<double> duration();
Type<std::string> text();
Type<std::filesystem::path> path();

Type<std::string> config_override();
Type<std::string> data_source();
Type<std::string> tokenizer_source();
Type<StepRange> step_range();
Type<std::optional<int64_t>> chunk_size();

/// The index of `word` among `choices`, in any letter case.
size_t choose(std::string_view word, const std::vector<std::string>& choices);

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

}  // namespace weft::key_types
