#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/options.h"
#include "checkpoint/run_lock.h"
#include "checkpoint/state.h"
#include "memory/named_tensor.h"

namespace weft {

/// A checkpoint that has been published.
struct SaveReport {
  int64_t step = 0;
  std::filesystem::path folder;
  int64_t bytes = 0;
  double total_seconds = 0;  ///< From save() until it was published and, if need be, read back.
};

/// Saves checkpoints, one at a time. The constructor, save(), poll() and finish() are collective,
/// and a failure comes out of one of them on all ranks, with nothing older removed. A writer prunes
/// nothing until it has read its first checkpoint back from the file system.
class CheckpointWriter {
 public:
  /// Into the run's checkpoints/step-N. All ranks pass the same `tensors`, with their prefixes.
  CheckpointWriter(World& world, Device& device, const RunLock& run, CheckpointOptions options,
                   std::vector<NamedTensor> tensors);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  /// Waits for a save that is still running, but does not report its failure.
  ~CheckpointWriter();

  /// The one buffer that a writer takes from the host arena, and holds until it is destroyed.
  /// `total_bytes` counts the values of all `ranks` together.
  static int64_t host_bytes(const CheckpointOptions& options, const std::vector<Segment>& segments,
                            int64_t total_bytes, int ranks);
  /// Allocates that buffer now instead of in the first save. It is not collective.
  void reserve(const std::vector<Segment>& segments);

  /// Waits for the device and for the previous save, and then starts a new one. The `segments` of
  /// all ranks together must cover each element exactly once, and may be modified as soon as this
  /// returns. Rank 0's `state` is saved. A step that the run already holds is not written again.
  /// Returns the seconds that this call took.
  double save(const CheckpointState& state, const std::vector<Segment>& segments,
              bool keep_for_good = false);

  /// Call it every step. It never waits for a save, and costs nothing when none is running. Returns
  /// the checkpoints published since the last poll() or finish(), synchronous ones too.
  std::vector<SaveReport> poll();
  /// As poll(), but waits until the save is published.
  std::vector<SaveReport> finish();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace weft
