// Hashes a run's input files in full, with the ranks sharing the work.
#pragma once

#include <functional>
#include <vector>

#include "checkpoint/state.h"
#include "io/hash.h"
#include "parallel/world.h"

namespace weft {

/// A file's stamp is its path, size, mtime and ctime. Checkpoints record the hash that goes with
/// each stamp, so a later start reads a file only if it was written, replaced, copied or moved.
class FileHasher {
 public:
  explicit FileHasher(World& world) : world_(world) {}

  /// Learns the hashes that a checkpoint has recorded. All ranks must learn the same.
  void remember(const CheckpointState& state);
  /// Records the hashes that hash() has returned.
  void record_in(CheckpointState& state) const;

  /// Collective. Returns hash_file() of each path that `list` returns on rank 0. It leaves out
  /// paths that are not regular files, so that their readers can name the fault.
  FileHashes hash(const std::function<std::vector<std::filesystem::path>()>& list);

 private:
  World& world_;
  std::map<int64_t, int64_t> known_;  ///< From stamps to hashes.
  std::map<int64_t, int64_t> used_;
};

}  // namespace weft
