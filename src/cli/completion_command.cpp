#include <fmt/format.h>
#include <fmt/ranges.h>

#include "cli/commands.h"
#include "deck/keys.h"

namespace weft {
namespace {

// Bash splits words at "=", so the whole word is taken from the line. Where there are no
// candidates, file names are completed.
constexpr std::string_view script = R"bash(_weft() {{
  local line=${{COMP_LINE:0:COMP_POINT}} words='' option=$3
  local word=${{line##* }}
  local keys='{keys}'
  [[ $word == --*=* ]] && option=${{word%%=*}}
  if ((COMP_CWORD == 1)); then
    words='{commands} --help --version'
  elif [[ $word == -* && $word != *=* ]]; then
    case ${{COMP_WORDS[1]}} in
{options}    esac
  else
    case $option in
{choices}    esac
  fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$2")
  if [[ ${{COMPREPLY[0]-}} == *= ]]; then compopt -o nospace 2>/dev/null; fi
  return 0
}}
complete -o default -F _weft weft
)bash";

std::string choices_case(const std::string& name, const std::vector<std::string>& choices) {
  if (choices.empty()) return "";
  return fmt::format("      --{}) words='{}' ;;\n", name, fmt::join(choices, " "));
}

void print_script(const Arguments&) {
  std::vector<std::string> keys;
  std::vector<std::string> commands;
  std::string options;
  std::string choices;
  for (const Key& key : deck_keys()) {
    keys.push_back("--" + key.name + "=");
    choices += choices_case(key.name, key.choices);
  }
  for (const Command& command : all_commands()) {
    commands.push_back(command.name);
    std::string flags = command.takes_overrides ? "--help $keys" : "--help";
    for (const Flag& flag : command.flags) {
      flags += " --" + flag.name;
      choices += choices_case(flag.name, flag.choices);
    }
    options += fmt::format("      {}) words=\"{}\" ;;\n", command.name, flags);
  }
  fmt::print(fmt::runtime(script), fmt::arg("keys", fmt::to_string(fmt::join(keys, " "))),
             fmt::arg("commands", fmt::to_string(fmt::join(commands, " "))),
             fmt::arg("options", options), fmt::arg("choices", choices));
}

}  // namespace

Command completion_command() {
  return {.name = "completion",
          .summary = "Print Bash's completion of commands, options and keys.",
          .details = "Add this line to ~/.bashrc: source <(weft completion)",
          .run = print_script};
}

}  // namespace weft
