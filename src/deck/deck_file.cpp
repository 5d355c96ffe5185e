// Boost's INI parser knows no line numbers, quotes or ";" comments, and cuts a value at any "#".
// So it is given one line at a time, with those parts dealt with here.
#include "deck/deck_file.h"

#include <algorithm>
#include <boost/program_options/errors.hpp>
#include <boost/program_options/options_description.hpp>
#include <boost/program_options/parsers.hpp>
#include <sstream>

#include "deck/keys.h"
#include "deck/values.h"
#include "io/text_file.h"

namespace weft {
namespace {

namespace po = boost::program_options;

constexpr int64_t largest_deck = 4 << 20;
constexpr char hidden_hash = '\x01';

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
  return lower_case(name);
}

Assignment parse_assignment(const std::string& section, std::string line) {
  if (line.find(hidden_hash) != line.npos) refuse("the line holds a control character");
  std::ranges::replace(line, '#', hidden_hash);
  std::istringstream text(section.empty() ? line : fmt::format("[{}]\n{}", section, line));
  std::vector<po::option> options;
  try {
    options = po::parse_config_file(text, po::options_description(), true).options;
  } catch (const po::invalid_syntax&) {
    options.clear();
  }
  if (options.empty() || line.starts_with('=')) refuse("expected key = value, or [section]");
  const std::string key = lower_case(trim(options[0].string_key));
  std::string value = options[0].value.at(0);
  std::ranges::replace(value, hidden_hash, '#');
  return {find_key(key).name, unquote_value(value)};
}

}  // namespace

std::vector<Assignment> read_deck_file(const std::filesystem::path& file) {
  std::istringstream lines(read_text_file(file, largest_deck));
  std::vector<Assignment> assignments;
  std::string section;
  int64_t number = 0;
  for (std::string text; std::getline(lines, text);) {
    const std::string origin = fmt::format("{}, line {}", file.string(), ++number);
    const std::string_view line = trim(text);
    if (is_blank_or_comment(line)) continue;
    try {
      if (line.front() == '[') {
        section = section_name(line);
      } else {
        assignments.push_back(parse_assignment(section, std::string(line)));
        assignments.back().origin = origin;
      }
    } catch (const Error& error) {
      refuse("{}: {}", origin, error.what());
    }
  }
  return assignments;
}

}  // namespace weft
