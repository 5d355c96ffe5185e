#include "tokenizer/pre_tokenizer.h"

#include "io/utf8.h"
#include "tokenizer/spec.h"
#include "tokenizer/unicode.h"

namespace weft::tokenizing {
namespace {

using Step = PreTokenizer::Step;

constexpr const char* byte_level_words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// What a split does with the delimiters.
enum class Behavior { removed, isolated, with_previous, with_next, contiguous };

Behavior parse_behavior(const std::string& name) {
  if (name == "Removed") return Behavior::removed;
  if (name == "Isolated") return Behavior::isolated;
  if (name == "MergedWithPrevious") return Behavior::with_previous;
  if (name == "MergedWithNext") return Behavior::with_next;
  if (name == "Contiguous") return Behavior::contiguous;
  refuse_component("split behavior", name);
}

bool joins(Behavior behavior, bool left_is_delimiter, bool right_is_delimiter) {
  if (behavior == Behavior::with_previous) return right_is_delimiter && !left_is_delimiter;
  if (behavior == Behavior::with_next) return left_is_delimiter && !right_is_delimiter;
  return behavior == Behavior::contiguous && left_is_delimiter == right_is_delimiter;
}

/// Splits a word at its delimiters: words.matches, or with `invert` the text between them.
void split_word(std::string_view word, Behavior behavior, bool invert, Words& words) {
  size_t start = 0;
  size_t end = 0;
  bool after_delimiter = false;
  const auto close_part = [&] {
    if (end > start && !(after_delimiter && behavior == Behavior::removed)) {
      words.list.push_back(word.substr(start, end - start));
    }
    start = end;
  };
  const auto extend = [&](size_t to, bool is_delimiter) {
    if (!joins(behavior, after_delimiter, is_delimiter)) close_part();
    end = to;
    after_delimiter = is_delimiter;
  };
  for (const Match& match : words.matches) {
    if (match.begin > end) extend(match.begin, invert);
    extend(match.end, !invert);
  }
  if (word.size() > end) extend(word.size(), invert);
  close_part();
}

Step split_at(Pattern pattern, Behavior behavior, bool invert = false) {
  return
      [pattern = std::move(pattern), behavior, invert](std::string_view word, Place, Words& words) {
        pattern.find_all(word, words.matches);
        split_word(word, behavior, invert, words);
      };
}

template <class Predicate>
Step split_at_characters(Predicate is_delimiter, Behavior behavior) {
  return [=](std::string_view word, Place, Words& words) {
    words.matches.clear();
    for (size_t at = 0; at < word.size();) {
      const size_t start = at;
      if (is_delimiter(next_character(word, at))) words.matches.push_back({start, at});
    }
    split_word(word, behavior, false, words);
  };
}

bool is_digit(char32_t character) {
  if (character < 0x80) return character >= '0' && character <= '9';
  return unicode::find(unicode::digits, character) != nullptr;
}

bool is_punctuation(char32_t character) {
  if (character >= 'a' && character <= 'z') return false;
  return unicode::find(unicode::punctuation, character) != nullptr;
}

/// Replaces spaces with `mark`. As `scheme` says, it also prepends one to a word that has none.
Step mark_spaces(const std::string& mark, const std::string& scheme) {
  return [mark, space = Pattern::literal(" "), always = scheme == "always",
          first = scheme == "first"](std::string_view word, Place place, Words& words) {
    std::string& marked = words.rewritten.emplace_front(space.replace_all(word, mark));
    const bool wanted = always ? place != Place::continued : first && place == Place::start;
    if (wanted && !marked.starts_with(mark)) marked.insert(0, mark);
    words.list.push_back(marked);
  };
}

}  // namespace

std::string prepend_scheme(const Json& spec) {
  if (!value_or(spec, "add_prefix_space", true)) return "never";
  auto scheme = value_or<std::string>(spec, "prepend_scheme", "always");
  if (scheme != "always" && scheme != "first" && scheme != "never") {
    refuse_component("prepend_scheme", scheme);
  }
  return scheme;
}

PreTokenizer::PreTokenizer(const Json& spec) {
  for_each_step(spec, "pretokenizers",
                [this](const Json& step, const std::string& type) { add_step(step, type); });
}

void PreTokenizer::add_step(const Json& spec, const std::string& type) {
  if (byte_level_) refuse_component("pre-tokenizer", type + " after ByteLevel");
  if (type == "ByteLevel") {
    byte_level_ = true;
    if (value_or(spec, "add_prefix_space", true)) steps_.push_back(mark_spaces(" ", "always"));
    if (value_or(spec, "use_regex", true)) {
      steps_.push_back(split_at(Pattern::regex(byte_level_words), Behavior::isolated));
    }
  } else if (type == "Split") {
    steps_.push_back(split_at(Pattern::from_json(spec.at("pattern")),
                              parse_behavior(spec.at("behavior")),
                              value_or(spec, "invert", false)));
  } else if (type == "Digits") {
    const bool single = value_or(spec, "individual_digits", false);
    steps_.push_back(
        split_at_characters(is_digit, single ? Behavior::isolated : Behavior::contiguous));
  } else if (type == "Punctuation") {
    const auto behavior = value_or<std::string>(spec, "behavior", "Isolated");
    steps_.push_back(split_at_characters(is_punctuation, parse_behavior(behavior)));
  } else if (type == "WhitespaceSplit") {
    steps_.push_back(split_at_characters(unicode::is_space, Behavior::removed));
  } else if (type == "BertPreTokenizer") {
    steps_.push_back(split_at_characters(unicode::is_space, Behavior::removed));
    steps_.push_back(split_at_characters(is_punctuation, Behavior::isolated));
  } else if (type == "Metaspace") {
    const auto mark = spec.at("replacement").get<std::string>();
    steps_.push_back(mark_spaces(mark, prepend_scheme(spec)));
    if (value_or(spec, "split", true)) {
      steps_.push_back(split_at(Pattern::literal(mark), Behavior::with_next));
    }
  } else {
    refuse_component("pre-tokenizer", type);
  }
}

void PreTokenizer::split(std::string_view text, Place place, Words& words) const {
  words.rewritten.clear();
  words.list.assign(1, text);
  for (const Step& step : steps_) {
    words.previous.swap(words.list);
    words.list.clear();
    for (std::string_view word : words.previous) {
      step(word, word.data() == text.data() ? place : Place::inside, words);
    }
  }
}

}  // namespace weft::tokenizing
