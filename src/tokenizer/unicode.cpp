#include "tokenizer/unicode.h"

#include <vector>

#include "base/error.h"
#include "io/utf8.h"

namespace weft::unicode {
namespace {

using Characters = std::vector<utf8proc_int32_t>;

int combining_class(utf8proc_int32_t character) {
  return utf8proc_get_property(character)->combining_class;
}

/// utf8proc's own ordering takes quadratic time on a long run of marks.
void order_marks(Characters& run) {
  const auto is_mark = [](utf8proc_int32_t character) { return combining_class(character) != 0; };
  for (auto at = run.begin(); at != run.end();) {
    const auto first = std::find_if(at, run.end(), is_mark);
    at = std::find_if_not(first, run.end(), is_mark);
    if (at - first < 2) continue;
    std::stable_sort(first, at, [](utf8proc_int32_t left, utf8proc_int32_t right) {
      return combining_class(left) < combining_class(right);
    });
  }
}

void decompose(char32_t character, NormalForm form, Characters& run) {
  const int options = UTF8PROC_DECOMPOSE | (form.compatible ? UTF8PROC_COMPAT : 0);
  std::array<utf8proc_int32_t, 32> parts{};
  const auto count =
      utf8proc_decompose_char(static_cast<utf8proc_int32_t>(character), parts.data(), parts.size(),
                              static_cast<utf8proc_option_t>(options), nullptr);
  expect(count >= 0 && count <= std::ssize(parts), "a short decomposition");
  run.insert(run.end(), parts.begin(), parts.begin() + count);
}

void finish_run(Characters& run, NormalForm form, std::string& out) {
  order_marks(run);
  if (form.compose) {
    const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    run.resize(utf8proc_normalize_utf32(run.data(), std::ssize(run), options));
  }
  for (utf8proc_int32_t character : run) append_character(character, out);
  run.clear();
}

}  // namespace

std::string normalize(std::string_view text, NormalForm form) {
  std::string out;
  out.reserve(text.size());
  Characters run;
  for (size_t at = 0; at < text.size();) {
    const char32_t character = next_character(text, at);
    const bool ascii_follows = at == text.size() || static_cast<unsigned char>(text[at]) < 0x80;
    const bool stays = character < 0x80 ? ascii_follows
                                        : find(never_normalized, character) != nullptr ||
                                              find(stand_ins, character) != nullptr;
    if (!stays) {
      decompose(character, form, run);
      continue;
    }
    if (!run.empty()) finish_run(run, form, out);
    append_character(character, out);
  }
  if (!run.empty()) finish_run(run, form, out);
  return out;
}

std::string to_lower_case(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  for (size_t at = 0; at < text.size();) {
    const char32_t character = next_character(text, at);
    if (character < 0x80) {
      out += static_cast<char>(character >= 'A' && character <= 'Z' ? character + 32 : character);
    } else if (character == U'\u0130') {
      out += "i\u0307";
    } else if (const Mapping* newer = find(lower_case, character)) {
      append_character(newer->to, out);
    } else {
      append_character(utf8proc_tolower(static_cast<utf8proc_int32_t>(character)), out);
    }
  }
  return out;
}

}  // namespace weft::unicode
