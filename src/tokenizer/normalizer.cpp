#include "tokenizer/normalizer.h"

#include "io/utf8.h"
#include "tokenizer/pattern.h"
#include "tokenizer/spec.h"
#include "tokenizer/unicode.h"

namespace weft::tokenizing {
namespace {

constexpr unicode::Range bert_ideographs[] = {
    {0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},  {0x20000, 0x2A6DF},
    {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F}};

std::string without_accents(std::string_view text) {
  const std::string decomposed = unicode::normalize(text, {});
  std::string out;
  for (size_t at = 0; at < decomposed.size();) {
    const char32_t character = next_character(decomposed, at);
    if (character < 0x80 || unicode::find(unicode::bert_accents, character) == nullptr) {
      append_character(character, out);
    }
  }
  return out;
}

struct BertNormalizer {
  bool clean = true;
  bool space_ideographs = true;
  bool lower_case = true;
  bool strip_accents = true;

  std::string operator()(std::string_view text, Place /*place*/) const {
    std::string out;
    for (size_t at = 0; at < text.size();) {
      const char32_t character = next_character(text, at);
      if (character >= ' ' && character <= '~') {
        out += static_cast<char>(character);
      } else if (clean && unicode::find(unicode::bert_controls, character) != nullptr) {
        continue;
      } else if (space_ideographs && unicode::find(bert_ideographs, character) != nullptr) {
        out += ' ';
        append_character(character, out);
        out += ' ';
      } else {
        append_character(clean && unicode::is_space(character) ? U' ' : character, out);
      }
    }
    if (strip_accents) out = without_accents(out);
    return lower_case ? unicode::to_lower_case(out) : out;
  }
};

Normalizer::Step normalizer_step(const Json& spec, const std::string& type) {
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    const unicode::NormalForm form{.compose = type.ends_with('C'), .compatible = type[2] == 'K'};
    return [form](std::string_view text, Place) { return unicode::normalize(text, form); };
  }
  if (type == "Lowercase") {
    return [](std::string_view text, Place) { return unicode::to_lower_case(text); };
  }
  if (type == "Prepend") {
    return [prefix = spec.at("prepend").get<std::string>()](std::string_view text, Place place) {
      const bool bare = text.empty() || place == Place::continued;
      return bare ? std::string(text) : prefix + std::string(text);
    };
  }
  if (type == "Replace") {
    return [pattern = Pattern::from_json(spec.at("pattern")),
            content = spec.at("content").get<std::string>()](std::string_view text, Place) {
      return pattern.replace_all(text, content);
    };
  }
  if (type != "BertNormalizer") refuse_component("normalizer", type);
  const bool lower_case = value_or(spec, "lowercase", true);
  return BertNormalizer{.clean = value_or(spec, "clean_text", true),
                        .space_ideographs = value_or(spec, "handle_chinese_chars", true),
                        .lower_case = lower_case,
                        .strip_accents = value_or(spec, "strip_accents", lower_case)};
}

}  // namespace

Normalizer::Normalizer(const Json& spec) {
  for_each_step(spec, "normalizers", [this](const Json& step, const std::string& type) {
    steps_.push_back(normalizer_step(step, type));
  });
}

std::string Normalizer::apply(std::string_view text, Place place) const {
  std::string result(text);
  for (const auto& step : steps_) result = step(result, place);
  return result;
}

}  // namespace weft::tokenizing
