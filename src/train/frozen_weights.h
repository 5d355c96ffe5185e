// Stores the weights that a run does not train. See checkpoint/linked_files.h.
#pragma once

#include "checkpoint/linked_files.h"
#include "train/setup.h"

namespace weft {

/// The folder from which a job links files into its checkpoints. It is removed when the job ends,
/// since the checkpoints have links of their own.
class LinkedFolder {
 public:
  /// Collective. The run must be locked.
  LinkedFolder(World& world, const std::filesystem::path& run_dir);
  LinkedFolder(const LinkedFolder&) = delete;
  LinkedFolder& operator=(const LinkedFolder&) = delete;
  ~LinkedFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  bool removes_;
};

/// The other parts of a multimodal model count as frozen.
bool has_frozen_weights(const OpenModel& model);

/// Collective. Puts the model's frozen weights into `folder`, and returns their files. If the model
/// is a checkpoint with just those weights frozen, its files are linked instead.
std::vector<checkpoint::LinkedFile> store_frozen_weights(World& world, OpenModel& model,
                                                         Engine& engine, int64_t file_bytes,
                                                         const LinkedFolder& folder);

}  // namespace weft
