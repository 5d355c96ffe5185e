// config.json as text, which is how runs and checkpoints carry it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "architecture/config.h"

namespace weft {

/// The text with each KEY=VALUE of `model.set` laid over it; unchanged if there are none.
std::string with_overrides(const std::string& config, const std::vector<std::string>& overrides);

/// The text of the same model with at most `count` layers.
std::string with_first_layers(const std::string& config, int64_t count);

ModelConfig parse_model_config(const std::string& config);

/// The text with `model.task` in its `architectures`; unchanged if that says the same, or if there
/// is no task. Refuses a head that weft cannot train.
std::string with_task(const std::string& config, std::optional<ModelTask> task);

/// Whether `edited` asks for another task or other classes than `config`.
bool changes_head(const std::string& config, const std::string& edited);

/// One line for each field that can change what transformers computes, and that weft does not
/// follow.
std::vector<std::string> config_notes(const std::string& config);

}  // namespace weft
