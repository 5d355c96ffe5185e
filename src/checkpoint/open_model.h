#pragma once

#include "hub/model_files.h"

namespace weft {

/// Opens a MODEL: a Hugging Face folder, a config.json, a checkpoint folder, or a run folder's
/// newest checkpoint. `variant` may be empty, and must be for a checkpoint.
ModelFiles open_model(const std::filesystem::path& path, const std::string& variant = {});

}  // namespace weft
