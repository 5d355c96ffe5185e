#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "memory/chunk.h"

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
  /// Collective. Packs the parameters of `units` into chunks, and allocates their state.
  ChunkStore(const std::vector<UnitParameters>& units, ChunkOptions options, Device& device,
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
  void update(const UpdateStep& step);
  void discard_gradients();

  /// Zeroes a field and lets `filler`, if there is one, write what this rank holds.
  void fill(std::string_view field, const SegmentFiller& filler);
  /// After filling the master weights. Collective.
  void share_weights();
  /// Across all ranks, these cover once each element of each named tensor that has the field.
  std::vector<Segment> owned_segments(std::string_view field) const;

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

  ChunkOptions options_;  ///< Keeps the rules alive.
  Device& device_;
  Buffer squares_;
  std::deque<Chunk> chunks_;
  std::vector<Chunk*> trained_;  ///< Those on the device come first.
  std::vector<std::vector<Chunk*>> unit_chunks_;
  std::vector<std::pair<Chunk*, Reduction>> reducing_;
  std::vector<Reduction> downloading_;
  Summary summary_;
};

}  // namespace weft
