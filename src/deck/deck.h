// From a deck and the command line's overrides to Settings.
#pragma once

#include "deck/deck_file.h"
#include "deck/settings.h"

namespace weft {

/// Refuses, with file, line and cause, whatever is wrong with the values alone.
Settings read_deck(const std::filesystem::path& file, const std::vector<Assignment>& overrides);

/// Refuses data.mask-rate for a task that masks nothing.
void check_mask_rate(const DataOptions& data, ModelTask task);

/// Refuses settings in which the key `name` has no value.
void require_key(const Settings& settings, std::string_view name);

/// Refuses settings that have neither model.path nor run.from.
void require_model(const Settings& settings);

/// Refuses settings that lack a model, data, a length or a batch size.
void require_training_keys(const Settings& settings);

/// A sentence for each key that was set, but that the others leave without effect.
std::vector<std::string> idle_key_notes(const Settings& settings);

}  // namespace weft
