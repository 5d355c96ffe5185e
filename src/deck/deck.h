// Reads a deck and the command line's overrides into Settings, and checks them.
#pragma once

#include "deck/deck_file.h"
#include "deck/settings.h"

namespace weft {

/// Refuses every mistake that shows without opening the model or the data. The message names the
/// file, the line and the cause.
Settings read_deck(const std::filesystem::path& file, const std::vector<Assignment>& overrides);

/// Refuses a decay that would rise. It checks nothing while optimizer.lr is unset.
void check_min_lr(const OptimizerOptions& optimizer);

/// Refuses data.mask-rate for a task that masks nothing.
void check_mask_rate(const DataOptions& data, ModelTask task);

/// Refuses settings in which the key `name` has no value.
void require_key(const Settings& settings, std::string_view name);

/// Refuses settings that have neither model.path nor run.from.
void require_model(const Settings& settings);

/// Refuses settings that lack a model, data, a length or a batch size.
void require_training_keys(const Settings& settings);

/// Returns a sentence for each key that is set but has no effect, given the other keys.
std::vector<std::string> idle_key_notes(const Settings& settings);

}  // namespace weft
