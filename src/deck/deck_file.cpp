#include "deck/deck_file.h"

#include <sstream>

#include "deck/keys.h"
#include "deck/values.h"
#include "io/text_file.h"

namespace weft {
namespace {

constexpr int64_t largest_deck = 4 << 20;

bool is_blank_or_comment(std::string_view text) {
  text = trim(text);
  return text.empty() || text.front() == '#' || text.front() == ';';
}

std::string section_name(std::string_view line) {
  const size_t close = line.find(']');
  if (close == line.npos || !is_blank_or_comment(line.substr(close + 1))) {
    refuse("expected [section] on a line of its own");
  }
  const std::string_view name = trim(line.substr(1, close - 1));
  if (name.empty()) refuse("the section has no name");
  return folded(name);
}

Assignment parse_assignment(const std::string& section, std::string_view line) {
  const size_t equals = line.find('=');
  if (equals == line.npos || equals == 0) refuse("expected key = value, or [section]");
  const std::string leaf = folded(trim(line.substr(0, equals)));
  return {find_key(section.empty() ? leaf : section + '.' + leaf).name,
          unquote_value(line.substr(equals + 1))};
}

}  // namespace

std::vector<Assignment> read_deck_file(const std::filesystem::path& file) {
  return parse_deck(read_text_file(file, largest_deck), file);
}

std::vector<Assignment> parse_deck(const std::string& deck, const std::string& name) {
  std::istringstream lines(deck);
  std::vector<Assignment> assignments;
  std::string section;
  int64_t number = 0;
  for (std::string text; std::getline(lines, text);) {
    const std::string origin = fmt::format("{}, line {}", name, ++number);
    const std::string_view line = trim(text);
    if (is_blank_or_comment(line)) continue;
    try {
      if (line.front() == '[') {
        section = section_name(line);
      } else {
        assignments.push_back(parse_assignment(section, line));
        assignments.back().origin = origin;
      }
    } catch (const Error& error) {
      refuse("{}: {}", origin, error.what());
    }
  }
  return assignments;
}

}  // namespace weft
