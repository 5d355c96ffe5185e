// The one table of the deck's keys. Parsing, help, completion, deck.ini and resuming all read it.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "deck/settings.h"

namespace weft {

struct Key {
  std::string name;
  std::string value_name;  ///< The placeholder in the help text, such as "COUNT" or "PATH".
  std::string meaning;
  std::string when_unset;  ///< Tells the help text what happens if the key has no value.
  std::vector<std::string> choices;
  bool affects_result = false;
  bool repeatable = false;

  /// Checks and stores one value, whose paths are relative to `base`. An error names only the
  /// cause, and the caller adds the file and line.
  std::function<void(Settings&, std::string_view text, const std::filesystem::path& base)> read;
  /// Returns the values in a canonical spelling that `read` accepts, or none if the key is unset.
  std::function<std::vector<std::string>(const Settings&)> write;

  std::string section() const { return name.substr(0, name.find('.')); }
  std::string leaf() const { return name.substr(name.find('.') + 1); }
  bool has_default() const { return !write(Settings{}).empty(); }
  std::string default_text() const { return has_default() ? write(Settings{})[0] : when_unset; }
};

/// All keys, grouped by section.
const std::vector<Key>& deck_keys();

/// Refuses an unknown key, and suggests the most similar valid one.
const Key& find_key(std::string_view name);

}  // namespace weft
