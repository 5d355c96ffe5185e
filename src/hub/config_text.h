// Operations on the text of config.json, which is the form in which runs and checkpoints keep it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "architecture/config.h"

namespace weft {

/// Turns a published config into that of the model which weft trains: the text model of a
/// multimodal one, with widened weights. Any other text is returned unchanged.
std::string as_trained(const std::string& config);

/// Applies each KEY=VALUE of `model.set`. Without any, the text is returned unchanged.
std::string with_overrides(const std::string& config, const std::vector<std::string>& overrides);

ModelConfig parse_model_config(const std::string& config);

/// Writes `model.task` into `architectures`. The text is returned unchanged if it already has that
/// task, or if none is given. Refuses a head that weft cannot train.
std::string with_task(const std::string& config, std::optional<ModelTask> task);

/// What the user has changed in the config since the files were saved.
struct ConfigEdits {
  bool head = false;        ///< The task or the classes have changed.
  bool vocabulary = false;  ///< vocab_size is overridden, so the files may have fewer tokens.
  std::vector<std::string> stored_classes;
};

/// `edited` is `config` after the `overrides` of `model.set`, and after `model.task`.
ConfigEdits config_edits(const std::string& config, const std::vector<std::string>& overrides,
                         const std::string& edited);

/// Returns pad_token_id, or -1 if the config has none.
int64_t pad_token_of(const std::string& config);
/// Returns the first id of eos_token_id, if there is one.
std::optional<int32_t> eos_token_of(const std::string& config);

/// Returns a log line for each field that has no effect although its user may expect one.
std::vector<std::string> config_notes(const std::string& config);

}  // namespace weft
