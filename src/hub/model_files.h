// A model as it lies on disk, before anything is checked against its config.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "hub/side_files.h"
#include "memory/named_tensor.h"

namespace weft {

struct ModelFiles {
  std::filesystem::path origin;  ///< What was opened, for messages.
  std::string config;            ///< The text of config.json.
  SideFiles side_files;
  /// The tensors under their stored names (see StrictWeights), or null for a bare config.json.
  std::unique_ptr<TensorSource> weights;
  /// The type in which the weights are stored or, for a checkpoint, in which its run computed.
  std::optional<DType> dtype;
  std::vector<std::filesystem::path> weight_files;  ///< Those of a Hugging Face folder.
};

/// Opens a Hugging Face folder, which must hold weights, or a config.json, of any name, with the
/// side files that lie next to it. `variant` may be empty unless the folder holds several.
ModelFiles open_hub_model(const std::filesystem::path& path, const std::string& variant);

}  // namespace weft
