#include "checkpoint/open_model.h"

#include "checkpoint/folders.h"
#include "checkpoint/reader.h"

namespace weft {

ModelFiles open_model(const std::filesystem::path& path, const std::string& variant) {
  const std::optional<std::filesystem::path> folder = locate_checkpoint(path);
  if (!folder) return open_hub_model(path, variant);
  if (!variant.empty()) {
    refuse("{} is a checkpoint, and has no variant '{}'", folder->string(), variant);
  }
  const auto checkpoint = std::make_shared<Checkpoint>(*folder);
  const CheckpointState& state = checkpoint->state();
  for (const auto& [name, bytes] : state.side_files) {
    if (is_side_file_name(name)) continue;
    refuse("{} holds a file that no model folder may: '{}'", folder->string(), name);
  }
  return {*folder, state.config, state.side_files, tensors_under(checkpoint)};
}

}  // namespace weft
