#pragma once

#include "hub/model_files.h"

namespace weft {

/// Makes `folder` a checkpoint of step 0 without optimizer state. It needs no MPI, and holds a few
/// MiB of weights at a time. `folder` changes only once every file is written, and a model that it
/// holds is refused unless `force` replaces it.
void write_model(const ModelFiles& model, const std::string& data_position,
                 const std::filesystem::path& folder, bool force);

}  // namespace weft
