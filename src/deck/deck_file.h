#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace weft {

/// `key = value` in a deck, or `--key=value`.
struct Assignment {
  std::string key;
  std::string value;
  std::string origin;  ///< For messages: "deck.ini, line 3" or "the command line".
};

/// Returns the assignments of an INI file in order. Refuses unknown keys.
std::vector<Assignment> read_deck_file(const std::filesystem::path& file);
/// The same for a deck's text. `name` is for messages.
std::vector<Assignment> parse_deck(const std::string& deck, const std::string& name);

}  // namespace weft
