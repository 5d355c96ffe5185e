#pragma once

#include <array>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "memory/chunk.h"
#include "memory/state_checksums.h"
#include "memory/whole_matrices.h"

namespace weft {

/// One unit's turn in the schedule. The next unit is known in advance, so prefetching never
/// guesses.
struct Visit {
  int unit = 0;
  bool backward = false;
  bool last_micro_batch = false;
  std::optional<int> next_unit;
};

/// The sums of squares over the elements of one parameter that this rank owns, by
/// Chunk::SquaresColumn. The gradient is as backward left it, so it is scaled and not clipped.
struct ParameterSquares {
  std::string first_tensor;
  std::array<double, Chunk::squares_columns> sums{};
};

/// One rank's weights, gradients and optimizer state. It implements data parallelism, ZeRO and
/// offloading.
class ChunkStore {
 public:
  /// Collective. Packs the parameters of `units` into chunks, and allocates their state.
  ChunkStore(const std::vector<UnitParameters>& units, ChunkOptions options, Device& device,
             Network& network, const Mesh& mesh);

  /// Makes the unit's parameters usable, and starts fetching the next unit's.
  void acquire(const Visit& visit);
  /// Frees weights that the next unit does not need, and starts reducing the completed gradients.
  void release(const Visit& visit);

  /// Completes every reduction, after the schedule. It also finishes adding the squares of the
  /// gradient elements that this rank owns to `squares`, which is one fp64 on the device.
  void finish_gradients();
  const Tensor& squares() const { return squares_; }

  /// Either of these ends a step, and leaves the gradients at zero or unset.
  void update(const UpdateStep& step);
  void discard_gradients();

  /// Waits for the last update, which must have had `measures_norms`, and returns its measurements.
  std::vector<ParameterSquares> measured_squares();

  /// Whether the masters and moments of this rank have changed between two updates. An update's
  /// finding shows once the next update has started. It needs ChunkOptions::audits.
  bool found_damage() const { return checksums_ && checksums_->found_damage(); }
  /// Waits for the last update's finding. If `rereads`, it also checks the state as it is now.
  void settle_checksums(bool rereads);

  /// Collective. Adds what `filler` writes to the parameters whose role is `buffer`.
  void add_to_buffers(const SegmentFiller& filler);

  /// Zeroes a field and lets `filler`, if there is one, write what this rank holds.
  void fill(std::string_view field, const SegmentFiller& filler);
  /// Collective. Call it after filling the master weights.
  void share_weights();
  /// Across all ranks, the segments cover each element of each tensor that has the field exactly
  /// once.
  std::vector<Segment> owned_segments(std::string_view field) const;

  struct Summary {
    StateBytes device;
    StateBytes host;
    int64_t chunks = 0;
    int64_t host_chunks = 0;
    int64_t chunk_bytes = 0;
    double waste = 0;  ///< The fraction of the chunks that is padding.
  };
  const Summary& summary() const { return summary_; }

 private:
  void start_reductions(const std::vector<Chunk*>& complete, bool last);
  void advance_reductions();
  void measure_next_update(bool measures);

  ChunkOptions options_;  ///< Keeps the rules alive.
  Device& device_;
  Buffer squares_;
  std::deque<Chunk> chunks_;
  std::vector<Chunk*> trained_;               ///< Those on the device come first.
  std::deque<WholeMatrices> whole_matrices_;  ///< For the dense matrices, and for the experts.
  std::optional<StateChecksums> checksums_;
  Buffer measured_;
  std::vector<std::vector<Chunk*>> unit_chunks_;
  std::vector<std::pair<Chunk*, Reduction>> reducing_;
  std::vector<Reduction> downloading_;
  int forward_visits_ = 0;  ///< Since the last reduction started.
  Summary summary_;
};

}  // namespace weft
