#include "tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <limits>

#include "io/utf8.h"
#include "tokenizer/spec.h"
#include "tokenizer/unicode.h"

namespace weft::tokenizing {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

std::string error_text(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

/// Translates an Oniguruma regex for PCRE2. It spells out \s, which in PCRE2 also matches U+180E.
std::string to_pcre2(std::string_view expression) {
  constexpr std::string_view spaces = R"(\t-\r\x{85}\p{Z})";
  std::string out;
  bool in_class = false;
  for (size_t at = 0; at < expression.size(); ++at) {
    const char symbol = expression[at];
    if (symbol != '\\' || at + 1 == expression.size()) {
      if (in_class && (symbol == '[' || expression.substr(at, 2) == "&&")) {
        refuse("the regex `{}` nests or intersects classes, which is not supported", expression);
      }
      in_class = symbol == '[' || (in_class && symbol != ']');
      out += symbol;
      continue;
    }
    const char escape = expression[++at];
    if (escape == 's') {
      out += in_class ? std::string(spaces) : fmt::format("[{}]", spaces);
    } else if (escape == 'S' && !in_class) {
      out += fmt::format("[^{}]", spaces);
    } else if (std::string_view("wWbBhH").find(escape) != std::string_view::npos) {
      // The two dialects disagree on what these match.
      refuse_component("regex escape", fmt::format("\\{} in `{}`", escape, expression));
    } else {
      out += {'\\', escape};
    }
  }
  return out;
}

/// Returns a copy in which each character that is too new for PCRE2 is replaced by an older one of
/// the same category. The copy is empty if there is no such character.
std::string with_stand_ins(std::string_view text) {
  std::string copy;
  for (size_t at = 0; at < text.size();) {
    const size_t start = at;
    if (static_cast<unsigned char>(text[at]) < 0xE0) {
      ++at;
    } else if (const auto* newer = unicode::find(unicode::stand_ins, next_character(text, at))) {
      if (copy.empty()) copy = text;
      std::string older;
      append_character(newer->to, older);
      copy.replace(start, older.size(), older);
    }
  }
  return copy;
}

}  // namespace

struct Pattern::Regex {
  Owned<pcre2_code> code{nullptr, pcre2_code_free};
  Owned<pcre2_match_context> limits{pcre2_match_context_create(nullptr), pcre2_match_context_free};
  bool has_categories = false;

  void find_all(std::string_view text, std::vector<Match>& matches) const {
    const std::string copy = has_categories ? with_stand_ins(text) : std::string();
    const auto* subject = reinterpret_cast<PCRE2_SPTR>(copy.empty() ? text.data() : copy.data());
    const Owned<pcre2_match_data> data(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    const PCRE2_SIZE* found = pcre2_get_ovector_pointer(data.get());
    for (size_t at = 0; at <= text.size();) {
      const auto match = [&](uint32_t options) {
        return pcre2_match(code.get(), subject, text.size(), at, PCRE2_NO_UTF_CHECK | options,
                           data.get(), limits.get());
      };
      int status = match(0);
      if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = match(PCRE2_NO_JIT);
      if (status == PCRE2_ERROR_NOMATCH) return;
      if (status < 0) refuse("the tokenizer's regex gave up on the text: {}", error_text(status));
      const bool empty = found[0] == found[1];
      if (!empty || matches.empty() || matches.back().end != found[0]) {
        matches.push_back({found[0], found[1]});
      }
      at = found[1];
      if (empty) at += at < text.size() ? character_size(text[at]) : 1;
    }
  }
};

Pattern Pattern::literal(std::string text) {
  if (text.empty()) refuse("a pattern is empty");
  Pattern pattern;
  pattern.literal_ = std::move(text);
  return pattern;
}

Pattern Pattern::regex(const std::string& expression) {
  const std::string translated = to_pcre2(expression);
  const Owned<pcre2_compile_context> context(pcre2_compile_context_create(nullptr),
                                             pcre2_compile_context_free);
  pcre2_set_newline(context.get(), PCRE2_NEWLINE_LF);
  auto regex = std::make_shared<Regex>();
  int error = 0;
  PCRE2_SIZE offset = 0;
  regex->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()),
                                  translated.size(),
                                  PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                                  &error, &offset, context.get()));
  if (!regex->code) refuse("the regex `{}` is not supported: {}", expression, error_text(error));
  // Where there is no JIT, the interpreter finds the same matches.
  pcre2_jit_compile(regex->code.get(), PCRE2_JIT_COMPLETE);
  pcre2_set_match_limit(regex->limits.get(), std::numeric_limits<uint32_t>::max());
  for (const char* escape : {"\\p", "\\P", "\\d", "\\D"}) {
    if (expression.find(escape) != std::string::npos) regex->has_categories = true;
  }
  Pattern pattern;
  pattern.regex_ = std::move(regex);
  return pattern;
}

Pattern Pattern::from_json(const Json& spec) {
  if (spec.contains("String")) return literal(spec.at("String"));
  return regex(spec.at("Regex"));
}

void Pattern::find_all(std::string_view text, std::vector<Match>& matches) const {
  matches.clear();
  if (text.empty()) return;
  if (regex_) return regex_->find_all(text, matches);
  for (size_t at = 0; (at = text.find(literal_, at)) != text.npos; at += literal_.size()) {
    matches.push_back({at, at + literal_.size()});
  }
}

std::string Pattern::replace_all(std::string_view text, std::string_view replacement) const {
  std::vector<Match> matches;
  find_all(text, matches);
  std::string out;
  size_t at = 0;
  for (const Match& match : matches) {
    out += text.substr(at, match.begin - at);
    out += replacement;
    at = match.end;
  }
  out += text.substr(at);
  return out;
}

}  // namespace weft::tokenizing
