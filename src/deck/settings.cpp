#include "deck/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "deck/keys.h"
#include "deck/values.h"

namespace weft {

std::string deck_text(const Settings& settings) {
  std::string text = "# Every value in effect. `weft train` on this file repeats the run.\n";
  std::string section;
  for (const Key& key : deck_keys()) {
    if (key.section() != section) {
      section = key.section();
      text += fmt::format("\n[{}]\n", section);
    }
    for (const std::string& value : key.write(settings)) {
      text += fmt::format("{} = {}\n", key.leaf(), quote_value(value));
    }
  }
  return text;
}

std::map<std::string, std::string> result_affecting_values(const Settings& settings) {
  std::map<std::string, std::string> values;
  for (const Key& key : deck_keys()) {
    if (key.affects_result)
      values[key.name] = fmt::format("{}", fmt::join(key.write(settings), "; "));
  }
  if (settings.model.task != ModelTask::masked) values.erase("data.mask-rate");
  return values;
}

}  // namespace weft
