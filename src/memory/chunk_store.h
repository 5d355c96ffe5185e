#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "memory/chunk.h"
#include "memory/options.h"
#include "parallel/network.h"

namespace weft {

/// One unit's turn in the schedule. The order is known in advance, so nothing has to be guessed.
struct Visit {
  int unit = 0;
  bool backward = false;
  bool last_micro_batch = false;
  std::optional<int> next_unit;
};

/// One rank's weights, gradients and optimizer state: data parallelism, ZeRO and offload at once.
class ChunkStore {
 public:
  /// The shards of the first `device_chunks` chunks rest on the device, the others on the host.
  /// Those on the host then finish their backward pass first, and are copied while it goes on.
  ChunkStore(ChunkPlan plan, const ChunkOptions& options, int64_t device_chunks, Device& device,
             Network& network, const Mesh& mesh);

  /// Makes the unit's parameters usable, and starts fetching the next unit's.
  void acquire(const Visit& visit);
  /// Drops weights that are not needed next, and starts summing gradients that are complete.
  void release(const Visit& visit);

  /// After the schedule: completes every sum. `squares`, one fp64 on the device, has by then
  /// grown by the squares of the gradient elements that this rank owns.
  void finish_gradients();
  const Tensor& squares() const { return squares_; }

  /// Either of these ends a step, and leaves the gradients at zero.
  void update(const kernels::Update& rule);
  void discard_gradients();

  /// Zeroes a field and lets `filler`, if there is one, write what this rank holds.
  void fill(Field field, const SegmentFiller& filler);
  /// After filling the master weights. Collective.
  void share_weights();
  /// Across all ranks, these cover each element of each named tensor once.
  std::vector<Segment> owned_segments(Field field) const;

  struct Summary {
    StateBytes device;
    StateBytes host;
    int64_t chunks = 0;
    int64_t host_chunks = 0;
    int64_t chunk_bytes = 0;
    double waste = 0;  ///< The share of the chunks that is padding.
  };
  const Summary& summary() const { return summary_; }

 private:
  void reduce(const std::vector<Chunk*>& complete, bool last);
  void advance_reductions();

  Device& device_;
  Buffer squares_;
  std::deque<Chunk> chunks_;
  std::vector<std::vector<Chunk*>> unit_chunks_;
  std::vector<std::pair<Chunk*, Reduction>> reducing_;
  std::vector<Reduction> downloading_;
  Summary summary_;
};

}  // namespace weft
