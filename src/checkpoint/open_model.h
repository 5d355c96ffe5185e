#pragma once

#include "hub/model_files.h"

namespace weft {

/// Opens a MODEL: a Hugging Face folder, a config.json, a checkpoint folder, or a run folder's
/// newest checkpoint. `variant` is optional, and a checkpoint has no variants.
ModelFiles open_model(const std::filesystem::path& path, const std::string& variant = {});

}  // namespace weft
