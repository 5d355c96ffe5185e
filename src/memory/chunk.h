#pragma once

#include <functional>
#include <limits>
#include <string_view>
#include <vector>

#include "memory/chunk_plan.h"
#include "memory/options.h"
#include "parallel/network.h"

namespace weft {

/// What every chunk of a store has in common.
struct ChunkOptions {
  MemoryOptions memory;
  DType dtype = DType::fp32;
  UpdateRules rules;  ///< Without rules nothing is trained, and a chunk holds only weights.
  /// The shards of this many chunks stay on the device, and those of later chunks are offloaded.
  /// Later chunks finish their backward pass first, so their copies overlap the rest of it.
  int64_t device_chunks = std::numeric_limits<int64_t>::max();
  uint64_t seed = 0;    ///< For stochastic rounding.
  bool audits = false;  ///< Whether updates keep checksums of the masters and moments.
};

/// Names for the values that a chunk keeps for each weight. An update rule's state goes by the name
/// that the rule gives it. For a chunk that is not trained, `master` means the weights themselves.
struct Field {
  static constexpr std::string_view master = "master";
  static constexpr std::string_view gradient = "gradient";
};

/// Writes the values of one segment, which lies on the device.
using SegmentFiller = std::function<void(const ParameterSpec&, const Segment&)>;

/// The bytes that stay allocated on the device, or on the host, for the whole run.
struct StateBytes {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;  ///< Master weights and the update rule's state.

  int64_t total() const { return weights + gradients + optimizer; }
};

/// A gradient reduction in flight. It keeps alive the buffers that other streams are using.
struct Reduction {
  Buffer transient;    ///< The whole gradient, unless that is resident.
  Buffer narrowed;     ///< The whole gradient in parallel.reduce-dtype.
  Buffer earlier_sum;  ///< The offloaded sum of earlier micro-batches, uploaded again.
  Event done;
  bool last = false;
};

/// The whole bf16 direction of a chunk whose rule works on whole matrices, and the event after
/// which the compute stream may use it.
struct ChunkDirection {
  Buffer values;
  Event ready;
};

/// A flat buffer of parameters, and this rank's shard of their state. The ZeRO stages differ only
/// in which unsharded buffers stay resident, and offloading only in where the shard is kept.
///
/// The replicas form a grid. The shard ranks together hold the state once, and the copy ranks hold
/// the same shard. ZeRO 0 has only copy ranks, and by default the other stages have only shard
/// ranks. A rank "holds" the shard that it updates, and "owns" the part of that shard which it
/// counts in the gradient norm and saves. The two differ only if there are several copy ranks.
class Chunk {
 public:
  Chunk(ChunkSpec spec, const ChunkOptions& options, Space space, Device& device, Network& network,
        const Mesh& mesh);

  const ChunkSpec& spec() const { return spec_; }
  Space space() const { return space_; }
  void count_bytes(StateBytes& device, StateBytes& host) const;

  // Weights.
  void prefetch();
  void acquire_weights();
  void evict();

  // Gradients. A resident gradient is reduced once per step, and any other once per micro-batch.
  // Either way, the copy ranks sum their shards once per step.
  bool gradient_is_resident() const { return gradient_is_resident_; }
  void acquire_gradient();
  Reduction start_reduction(bool last);
  /// Adds the result to the shard and, after the last micro-batch, its squares to `squares`. The
  /// reduction's buffers may be freed once `reduction.done` has been reached.
  void finish_reduction(Reduction& reduction, const Tensor& squares);

  // The update. `share_weights` is collective, and follows `update` or the master's `fill`.
  /// A rule for whole matrices takes the `direction` that sum_direction() has completed.
  void update(const UpdateStep& step, const ChunkDirection& direction = {});
  void clear_gradient();
  void share_weights();

  // A rule for whole matrices needs these two collectives before its update.
  /// Lets the rule propose a direction for this rank's shard, and gathers the other shards'.
  ChunkDirection gather_direction(const UpdateStep& step);
  /// Gives each rank its shard of the sum of all replicas' directions.
  void sum_direction(ChunkDirection& direction);

  /// From now on, updates add to these checksums, which lie in the chunk's space.
  void keep_checksums(const Tensor& checksums) { checksums_ = checksums; }
  /// Adds to the checksums as an update would, but changes nothing.
  void add_checksums();

  /// While `squares` is set, update() adds to the columns of SquaresColumn in it. It is fp64 on the
  /// device, with a row for each slot.
  enum SquaresColumn { of_gradient, of_weights, of_update, squares_columns };
  void measure_into(const Tensor& squares) { squares_ = squares; }

  /// Adds what `filler` writes to the weights of a chunk of fp32 buffers. `share_weights` follows.
  void add_to_weights(const SegmentFiller& filler);

  /// These two do nothing for a field that the chunk lacks.
  void fill(std::string_view field, const SegmentFiller& filler);
  /// Across all replicas, the segments cover each element exactly once.
  std::vector<Segment> owned_segments(std::string_view field) const;

 private:
  using SegmentVisitor = std::function<void(const ParameterSpec&, Segment)>;

  Tensor allocate_shard(DType dtype, int64_t StateBytes::*category);
  /// The part of a whole buffer that this rank updates.
  Tensor held(const Tensor& whole) const { return whole.col_range(held_first_, held_size_); }
  /// The part of a shard that this rank, among its copy ranks, counts in the norm and saves.
  Tensor owned(const Tensor& shard) const {
    return shard.col_range(owned_first_ - held_first_, owned_size_);
  }
  Tensor shard_of(std::string_view field) const;
  UpdateShard update_shard() const;
  void list_segments(uint64_t seed);
  Buffer copy_owned(const Tensor& shard) const;
  void add_squares(const Tensor& owned_values, SquaresColumn column) const;
  void store(const Tensor& values, const Tensor& shard);
  void visit_segments(int64_t first, const Tensor& values, Space space,
                      const SegmentVisitor& visitor) const;
  void bind(Tensor Parameter::*member, const Tensor& whole) const;
  /// Starts copying an offloaded gradient's shard back to the device, on the upload stream.
  Buffer upload_earlier_sum();
  /// If so, the first GEMMs after an update overwrite the gradient, and `reset_gradient` need not
  /// zero it.
  bool is_set_by_gemms() const;
  void reset_gradient();
  void stage_weights();
  /// Call this after the shard has changed.
  void publish_weights();
  void gather_weights();

  ChunkSpec spec_;
  DType reduce_dtype_;
  Space space_;
  Device& device_;
  Communicator* shard_ranks_;
  Communicator* copy_ranks_;
  DType dtype_;
  int64_t owned_size_;
  int64_t owned_first_;
  int64_t held_size_;
  int64_t held_first_;
  bool weights_are_resident_;
  bool gradient_is_resident_;

  Buffer whole_weights_;
  Buffer whole_gradient_;
  Event weights_ready_;
  Event downloaded_;
  /// Whether the gradient's shard holds earlier micro-batches of this step.
  bool has_sum_ = false;

  // This rank's shard. These are views of the whole buffers where possible, and in fp32 the weights
  // are also the master weights. `storage_` owns the rest.
  Tensor weights_;
  Tensor gradient_;
  Tensor master_;
  std::vector<Tensor> state_;
  Tensor host_direction_;  ///< Where an offloaded shard's direction passes through.
  std::vector<Buffer> storage_;
  StateBytes storage_bytes_;

  std::vector<ShardSegment> segments_;
  Tensor checksums_;
  Tensor squares_;
};

}  // namespace weft
