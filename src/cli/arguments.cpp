#include <fmt/format.h>

#include <boost/program_options/options_description.hpp>
#include <boost/program_options/parsers.hpp>
#include <boost/program_options/value_semantic.hpp>

#include "base/edit_distance.h"
#include "cli/commands.h"
#include "deck/key_types.h"
#include "deck/values.h"
#include "io/anchor_path.h"

namespace weft {
namespace {

namespace po = boost::program_options;

constexpr const char* origin = "the command line";
constexpr DType weight_dtypes[] = {DType::fp32, DType::bf16, DType::fp16};

/// Parses "--key=", which clears a value of the deck. Boost's own parser refuses that form.
std::vector<po::option> take_empty_value(std::vector<std::string>& words) {
  const std::string word = words.front();
  if (!word.starts_with("--") || word.size() < 4 || word.find('=') != word.size() - 1) return {};
  words.erase(words.begin());
  return {po::option(word.substr(2, word.size() - 3), {""})};
}

std::vector<po::option> split_words(const Command& command, const std::vector<std::string>& words) {
  po::options_description known;
  for (const Flag& flag : command.flags) {
    if (flag.value_name.empty()) {
      known.add_options()(flag.name.c_str(), "");
    } else {
      known.add_options()(flag.name.c_str(), po::value<std::string>());
    }
  }
  if (command.takes_overrides) {
    for (const Key& key : deck_keys())
      known.add_options()(key.name.c_str(), po::value<std::string>());
  }
  // Abbreviations are off, since one in a job script could change its meaning when a key is added.
  namespace style = po::command_line_style;
  try {
    return po::command_line_parser(words)
        .options(known)
        .style((style::unix_style & ~style::allow_guessing) | style::long_case_insensitive)
        .extra_style_parser(take_empty_value)
        .allow_unregistered()
        .run()
        .options;
  } catch (const po::error& error) {
    refuse("{}: {}", origin, error.what());
  }
}

[[noreturn]] void refuse_unknown(const Command& command, const std::string& name) {
  std::vector<std::string> names = {"help"};
  for (const Flag& flag : command.flags) names.push_back(flag.name);
  const std::string closest = nearest(name, names);
  const bool close = is_misspelling(name, closest);
  const bool short_form = name.starts_with('-');
  if (command.takes_overrides && !close && !short_form) find_key(name);
  refuse("weft {} has no option {}{:.80}. {}", command.name, short_form ? "" : "--", name,
         close ? fmt::format("Did you mean --{}?", closest)
               : fmt::format("See weft {} --help", command.name));
}

void add_option(Arguments& arguments, const Command& command, const po::option& option) {
  const std::string name = folded(option.string_key);
  if (option.unregistered) refuse_unknown(command, name);
  std::string value = option.value.empty() ? "" : option.value[0];
  const auto flag = std::ranges::find(command.flags, name, &Flag::name);
  if (flag == command.flags.end()) {
    arguments.overrides.push_back({name, value, origin});
    return;
  }
  if (!flag->value_name.empty() && value.empty()) refuse("--{} lacks its value", name);
  if (!flag->choices.empty()) {
    try {
      value = flag->choices[choose(value, flag->choices)];
    } catch (const Error& error) {
      refuse("--{} {}: {}", name, value, error.what());
    }
  }
  if (!arguments.flags.emplace(name, value).second) refuse("--{} is given twice. Keep one", name);
}

void check_complete(const Arguments& arguments, const Command& command) {
  const size_t given = arguments.operands.size();
  const size_t wanted = command.operands.size();
  if (given < wanted) refuse("{} is missing. Usage: {}", command.operands[given], usage(command));
  if (given > wanted && (wanted == 0 || !command.operands.back().ends_with("..."))) {
    refuse("{} is one word too many. Usage: {}", arguments.operands[wanted], usage(command));
  }
  for (const Flag& flag : command.flags) {
    if (flag.required && !arguments.has(flag.name)) {
      refuse("--{} is missing. Usage: {}", flag.name, usage(command));
    }
  }
}

template <class Parse>
auto parse_flag(const Arguments& arguments, const std::string& flag, Parse parse)
    -> std::optional<decltype(parse(""))> {
  const std::optional<std::string> text = arguments.text(flag);
  if (!text) return std::nullopt;
  try {
    return parse(*text);
  } catch (const Error& error) {
    refuse("--{} {}: {}", flag, *text, error.what());
  }
}

}  // namespace

Arguments parse_arguments(const Command& command, const std::vector<std::string>& words) {
  Arguments arguments;
  for (const po::option& option : split_words(command, words)) {
    if (option.position_key >= 0) {
      arguments.operands.push_back(option.value.at(0));
    } else {
      add_option(arguments, command, option);
    }
  }
  check_complete(arguments, command);
  return arguments;
}

std::optional<std::string> Arguments::text(const std::string& flag) const {
  return has(flag) ? std::optional(flags.at(flag)) : std::nullopt;
}

std::optional<int64_t> Arguments::count(const std::string& flag, int64_t least) const {
  return parse_flag(*this, flag, [=](std::string_view text) {
    return key_types::count(least, INT64_MAX).parse(text, {});
  });
}

std::optional<int64_t> Arguments::bytes(const std::string& flag) const {
  return parse_flag(*this, flag, parse_bytes);
}

std::optional<std::filesystem::path> Arguments::path(const std::string& flag) const {
  return parse_flag(*this, flag, [](std::string_view text) {
    return anchor_path(text, std::filesystem::current_path());
  });
}

std::filesystem::path Arguments::output(size_t operand) const {
  const std::string& text = operands.at(operand);
  if (text.empty()) refuse("the output's name is empty. Name a folder");
  try {
    return anchor_path(text, std::filesystem::current_path());
  } catch (const Error& error) {
    refuse("{}: {}", text, error.what());
  }
}

std::optional<double> Arguments::number(const std::string& flag) const {
  return parse_flag(*this, flag, parse_number);
}

std::optional<DType> Arguments::dtype(const std::string& flag) const {
  return parse_flag(*this, flag, [](std::string_view text) {
    return weight_dtypes[choose(text, dtype_choices())];
  });
}

std::vector<std::string> dtype_choices() {
  std::vector<std::string> names;
  for (const DType dtype : weight_dtypes) names.emplace_back(name_of(dtype));
  return names;
}

}  // namespace weft
