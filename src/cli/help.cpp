#include "cli/commands.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <sstream>

#include "deck/keys.h"

namespace weft {
namespace {

constexpr size_t page_width = 80;

std::string wrap(const std::string& paragraph, size_t indent) {
  std::istringstream words(paragraph);
  std::string text;
  size_t column = 0;
  for (std::string word; words >> word;) {
    if (column > 0 && column + 1 + word.size() > page_width) {
      text += '\n';
      column = 0;
    }
    const size_t blanks = column == 0 ? indent : 1;
    text.append(blanks, ' ').append(word);
    column += blanks + word.size();
  }
  return text + '\n';
}

std::string spelling(const std::string& value_name, const std::vector<std::string>& choices) {
  return choices.empty() ? value_name : fmt::format("{}", fmt::join(choices, "|"));
}

std::string spelling(const Flag& flag) {
  if (flag.value_name.empty()) return "--" + flag.name;
  return fmt::format("--{} {}", flag.name, spelling(flag.value_name, flag.choices));
}

std::string key_help(const Key& key) {
  std::string value = spelling(key.value_name, key.choices);
  if (!key.choices.empty() && key.value_name != "WORD") value += "|" + key.value_name;
  std::string text = fmt::format("{} --{}={}", key.affects_result ? "*" : " ", key.name, value);
  if (key.repeatable) text += "  (repeatable)";
  if (!key.default_text().empty()) text += fmt::format("  (default: {})", key.default_text());
  return text + '\n' + wrap(key.meaning, 6);
}

std::string deck_help() {
  constexpr const char* preface =
      "Keys. In the deck, each is `key = value` under its [section], with paths relative to the "
      "deck. On the command line it replaces the deck's value. A resume refuses a change of a key "
      "marked *, unless run.allow-change names it.";
  std::string text = "\n" + wrap(preface, 0);
  std::string section;
  for (const Key& key : deck_keys()) {
    if (std::exchange(section, key.section()) != key.section()) text += '\n';
    text += key_help(key);
  }
  return text;
}

}  // namespace

std::string usage(const Command& command) {
  std::string text = "weft " + command.name;
  for (const std::string& operand : command.operands) text += " " + operand;
  for (const Flag& flag : command.flags) {
    text += flag.required ? " " + spelling(flag) : " [" + spelling(flag) + "]";
  }
  return command.takes_overrides ? text + " [--section.key=value]..." : text;
}

std::string program_help(const std::vector<Command>& commands) {
  std::string text =
      "weft trains transformers, on a laptop or on a cluster.\n\n"
      "Usage: weft COMMAND [ARGUMENTS]\n\nCommands:\n";
  for (const Command& command : commands) {
    text += fmt::format("  {:<12}{}\n", command.name, command.summary);
  }
  return text +
         "\nweft COMMAND --help describes a command, and weft train --help every key of the deck.\n"
         "weft --version names this build.\n\n"
         "Exit status:\n"
         "   0  done\n"
         "   1  failure while running\n"
         "   2  bad input; nothing was written\n"
         "  69  a rank, device or link was lost; another try may work\n"
         "  75  stopped early with a checkpoint saved; run it again\n";
}

std::string command_help(const Command& command) {
  std::string text = fmt::format("Usage: {}\n\n{}", usage(command), wrap(command.summary, 0));
  std::istringstream paragraphs(command.details);
  for (std::string paragraph; std::getline(paragraphs, paragraph);) {
    if (!paragraph.empty()) text += '\n' + wrap(paragraph, 0);
  }
  if (!command.flags.empty()) text += "\nOptions:\n";
  for (const Flag& flag : command.flags) {
    text += fmt::format("  {}\n{}", spelling(flag), wrap(flag.meaning, 6));
  }
  return command.takes_overrides ? text + deck_help() : text;
}

}  // namespace weft
