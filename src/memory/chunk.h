#pragma once

#include <functional>
#include <vector>

#include "kernels/update.h"
#include "memory/chunk_plan.h"
#include "parallel/communicator.h"

namespace weft {

/// What every chunk of a store has in common.
struct ChunkOptions {
  int zero = 1;
  DType dtype = DType::fp32;
  DType reduce_dtype = DType::fp32;
  int moments = 2;     ///< How many the optimizer keeps.
  bool trains = true;  ///< Without training there are only weights.
};

enum class Field { master, gradient, first_moment, second_moment };

/// Writes the values of one segment, which lies on the device.
using SegmentFiller = std::function<void(const ParameterSpec&, const Segment&)>;

/// Bytes that rest in one space for the whole run.
struct StateBytes {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;  ///< Master weights and moments.

  int64_t total() const { return weights + gradients + optimizer; }
};

/// A gradient on its way to its owners. It keeps alive what the other streams are using.
struct Reduction {
  Buffer transient;    ///< The whole gradient, unless that is resident.
  Buffer narrowed;     ///< The same, in the type that is communicated.
  Buffer earlier_sum;  ///< From the host.
  Event done;
  bool last = false;
};

/// One flat run of parameters, and this rank's shard of their state. The ZeRO stages differ only
/// in which whole buffers are resident, and placement only in where the shard rests.
class Chunk {
 public:
  Chunk(ChunkSpec spec, const ChunkOptions& options, Space space, Device& device,
        Communicator& replicas);

  const ChunkSpec& spec() const { return spec_; }
  Space space() const { return space_; }
  void count_bytes(StateBytes& device, StateBytes& host) const;

  // Weights.
  void prefetch();
  void acquire_weights();
  void evict();

  // Gradients. A resident one is summed over the replicas once a step, others every micro-batch.
  bool gradient_is_resident() const { return gradient_is_resident_; }
  void acquire_gradient();
  Reduction start_reduction(bool last);
  /// Adds the result to the shard and, after the last micro-batch, its squares to `squares`. Leaves
  /// in `reduction.done` the point after which its buffers may go.
  void finish_reduction(Reduction& reduction, const Tensor& squares);

  // The update. `share_weights` is collective, and follows `update` or the master's `fill`.
  void update(kernels::Update rule);
  void clear_gradient();
  void share_weights();

  void fill(Field field, const SegmentFiller& filler);
  /// Across the replicas, these cover each element once.
  std::vector<Segment> owned_segments(Field field) const;

 private:
  using SegmentVisitor = std::function<void(const ParameterSpec&, Segment)>;

  Tensor allocate_shard(DType dtype, int64_t StateBytes::*category);
  /// The part of a whole buffer that this rank updates: its own, or all of it under ZeRO 0.
  Tensor held(const Tensor& whole) const { return whole.col_range(held_first_, held_size_); }
  Tensor owned(const Tensor& shard) const {
    return shard.col_range(owned_first_ - held_first_, owned_size_);
  }
  const Tensor& shard_of(Field field) const;
  void visit_segments(int64_t first, const Tensor& values, Space space,
                      const SegmentVisitor& visitor) const;
  void bind(Tensor Parameter::*member, const Tensor& whole) const;
  void stage_weights();
  /// After the shard has changed.
  void publish_weights();
  void gather_weights();

  ChunkSpec spec_;
  ChunkOptions options_;
  Space space_;
  Device& device_;
  Communicator& replicas_;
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
  bool has_sum_ = false;  ///< The gradient's shard holds earlier micro-batches of this step.

  // The shard. These look into the whole buffers where they can, and in fp32 the weights are the
  // master; `storage_` owns the rest.
  Tensor weights_;
  Tensor gradient_;
  Tensor master_;
  Tensor first_moment_;
  Tensor second_moment_;
  std::vector<Buffer> storage_;
  StateBytes storage_bytes_;
};

}  // namespace weft
