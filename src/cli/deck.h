// From a deck and the command line's overrides to Settings.
#pragma once

#include "cli/command.h"
#include "train/deck/settings.h"

namespace weft {

/// The lines of an INI file that set something, each with a key that exists.
std::vector<Assignment> read_deck_file(const std::filesystem::path& file);

/// Refuses, with file, line and cause, whatever is wrong with the values alone.
Settings read_deck(const std::filesystem::path& file, const std::vector<Assignment>& overrides);

/// Refuses settings that lack a model, data, a length or a batch size.
void require_training_keys(const Settings& settings);

/// A sentence for each key that was set, but that the others leave without effect.
std::vector<std::string> idle_key_notes(const Settings& settings);

}  // namespace weft
