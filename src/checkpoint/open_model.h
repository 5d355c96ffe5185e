#pragma once

#include "checkpoint/state.h"
#include "hub/model_files.h"

namespace weft {

/// Opens a MODEL: a Hugging Face or PEFT folder, a config.json, a checkpoint folder, or a run
/// folder's newest checkpoint. `variant` is optional, and a checkpoint has no variants.
ModelFiles open_model(const std::filesystem::path& path, const std::string& variant = {});

/// If the checkpoint's run has adapters, separates them from `model.weights`, which are its
/// tensors.
void split_off_saved_adapter(ModelFiles& model, const CheckpointState& state);

}  // namespace weft
