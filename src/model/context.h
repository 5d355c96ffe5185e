// What every layer needs to know about this rank and about the current micro-batch.
#pragma once

#include <array>
#include <span>

#include "architecture/config.h"
#include "kernels/device.h"
#include "kernels/elementwise.h"
#include "memory/options.h"
#include "model/layers/postponed_work.h"
#include "model/layers/weight_gradients.h"
#include "model/sums.h"
#include "parallel/communicator.h"
#include "parallel/mesh.h"

namespace weft {

/// How a micro-batch's tokens map to the rows of activation matrices. Context parallelism gives a
/// rank one piece of every sample, or two in a ring. Sequence parallelism then splits those rows
/// evenly among the tensor ranks, and a rank's part is called its own rows. Both splits are padded
/// so that they divide. A pack is laid out as one long sample.
struct RowLayout {
  RowLayout(const Mesh& mesh, int64_t micro_batch, int64_t sequence_length)
      : samples(micro_batch),
        length(sequence_length),
        piece_rows(piece_length(mesh.layout(), length)),
        sample_rows(mesh.layout().is_ring() ? 2 * piece_rows : piece_rows),
        piece_starts{piece_rows * mesh.context_rank(),
                     piece_rows * (2 * mesh.layout().context - 1 - mesh.context_rank())},
        token_rows(samples * sample_rows),
        own_rows(divide_up(token_rows, mesh.layout().tensor)),
        first_own_row(own_rows * mesh.tensor_rank()),
        all_rows(own_rows * mesh.layout().tensor) {}

  static int64_t piece_length(const Layout& layout, int64_t length) {
    if (!layout.is_ring()) return divide_up(length, layout.context);
    // The fastest attention kernels need whole tiles, which are worth a little padding.
    constexpr int64_t tile = 128;
    const int64_t rows = divide_up(length, 2 * layout.context);
    return rows >= 8 * tile ? round_up(rows, tile) : rows;
  }

  /// Returns the position in its sample of one of `all_rows`, or -1 for padding.
  int64_t position(int64_t row) const {
    const int64_t position = piece_starts[row % sample_rows / piece_rows] + row % piece_rows;
    return row < token_rows && position < length ? cached + position : -1;
  }

  int64_t samples;
  int64_t length;
  int64_t piece_rows;
  int64_t sample_rows;
  std::array<int64_t, 2> piece_starts;
  int64_t token_rows;
  /// The rows that this rank has between blocks, and wherever no matrix is sharded.
  int64_t own_rows;
  int64_t first_own_row;
  /// The rows of all tensor ranks together, which the sharded matrices multiply.
  int64_t all_rows;
  /// In generation, the number of earlier tokens, whose keys and values are in the KvCache.
  int64_t cached = 0;
};

class ExpertPool;
class KvCache;
class Objective;
class SharedWeightCasts;
struct MicroBatch;

/// This rank's settings, streams and process groups. They are fixed for the life of a model, except
/// for `rows`, which follows the length of each step's packs, and advances in generation.
struct ModelContext {
  const ModelConfig& config;
  Mesh mesh;
  RowLayout rows;
  int64_t longest_sequence;
  DType dtype;
  /// The type of the residual stream and of its gradient, which is `dtype` or fp32.
  DType residual_dtype;
  bool fp8 = false;  ///< Whether the blocks' GEMMs take fp8 operands.
  /// Whether weights are cast to fp8 once per step, not once per GEMM.
  bool keeps_fp8_weights = false;
  bool keeps_frozen_fp8_weights = false;  ///< Whether frozen ones are cast only once in all.
  /// Whether a parameter's `value` stays in memory, untouched, until its version rises.
  bool weights_are_resident = false;
  /// Whether an expert's weight gradient may be postponed to a later micro-batch, to cover an
  /// all-to-all there.
  bool postpones_expert_gradients = false;
  /// Whether local experts multiply two micro-batches' rows in one weight gradient.
  bool pairs_expert_gradients = false;
  Recompute recompute;
  uint64_t seed;
  Stream& compute;
  Stream& link;  ///< Stream::Role::activations, for the collectives on activations.
  Communicator& tensor_ranks;
  Communicator& context_ranks;
  Communicator& sample_ranks;  ///< Holds only this rank in a model without experts.
  Communicator& dispatch_ranks;
  /// Holds the buffers whose size depends on the routing. Without it, the device's arena does.
  ExpertPool* expert_pool = nullptr;
  KvCache* kv_cache = nullptr;  ///< Present only in generation.
  /// A rehearsal routes by these logits, fp32 [own rows, experts], in place of every router's.
  Tensor router_logits;
  mutable WeightGradients weight_gradients{compute};
  mutable PostponedWork postponed;
  mutable SharedWeightCasts* weight_casts = nullptr;
  /// The micro-batch that a block is computing, from which adapters take their dropout masks.
  mutable const MicroBatch* running_batch = nullptr;

  Buffer allocate(int64_t row_count, int64_t cols) const {
    return compute.allocate(dtype, row_count, cols);
  }

  /// Returns a copy in another type, or an empty buffer if the tensor already has that type.
  Buffer copy_as(DType type, const Tensor& tensor) const {
    if (tensor.dtype == type) return {};
    Buffer copy = compute.allocate(type, tensor.rows, tensor.cols);
    kernels::copy(compute, tensor, copy);
    return copy;
  }

  Buffer convert(DType type, Buffer buffer) const {
    return buffer.dtype == type ? std::move(buffer) : copy_as(type, buffer);
  }
};

/// The factors that seed the backward pass. Each is the loss scale times the loss's coefficient,
/// divided by its number of terms in the global batch, so gradients only ever need to be summed.
struct GradientScales {
  float task = 0;
  float balance = 0;
  float z = 0;
  float logit_z = 0;  ///< The head's z-loss has the task's terms, so this is only its coefficient.
};

/// The token by which each sample is classified. All tensors are i32, with -1 for none.
struct PooledTokens {
  Tensor rows;       ///< For each sample, the index of that token among this rank's own rows.
  Tensor classes;    ///< For each sample whose token this rank owns, its label.
  Tensor numbers;    ///< For each such sample, its index in the global batch.
  Tensor positions;  ///< For each sample, the 0 by which dropout knows that token.
  Tensor samples;    ///< For each own row, the sample that it represents.
};

/// The rows that have a label, which are the only ones that the head multiplies. All tensors are
/// i32. They are absent in a causal model's stream, where every row has a label.
struct ScoredRows {
  Tensor rows;    ///< Their indices among `all_rows`, padded with -1 to one of a few lengths.
  Tensor labels;  ///< One for each of `rows`.
  Tensor slots;   ///< For each of `all_rows`, its index in `rows`, or -1.
};

/// Where a micro-batch's rows lie in their samples. The layers read this, and never work it out
/// from row numbers. The tensors are i32 and of a fixed size. See TokenRows.
struct RowPlaces {
  Tensor positions;    ///< One for each of `all_rows`.
  Tensor samples;      ///< One for each own row, counted from the micro-batch's first.
  Tensor starts;       ///< Counted in own rows.
  Tensor all_numbers;  ///< For each of `all_rows`, its sample or, in a pack, its segment's number.

  /// The rest is present only in a pack, where each sequence is a segment. See kernels::Attention.
  Tensor segment_starts;
  std::span<const int32_t> host_segment_starts;
  Tensor segment_numbers;
  Tensor segments;  ///< For each of `all_rows`, its segment, or -1 for padding.
  Tensor numbers;   ///< For each own row, the number of its segment.
};

struct MicroBatch {
  bool training = true;
  bool replay = false;              ///< Set while full recomputation repeats a forward pass.
  int64_t later_micro_batches = 0;  ///< How many follow this one in the step.
  int64_t step = 0;
  int64_t first_sample = 0;  ///< The index of the first sample in the global batch, or 0 in a pack.
  std::span<const int64_t> samples;  ///< The index of each sample in the global batch.
  Tensor tokens;                     ///< i32, one for each of `all_rows`, with -1 for padding.
  Tensor labels;       ///< Shaped like `tokens`. Classification uses `pooled` instead.
  Tensor token_types;  ///< i32, one for each own row, if the model has token types.
  Tensor lengths;      ///< i32, the length of each padded sample of a bidirectional model.
  RowPlaces places;
  PooledTokens pooled;
  ScoredRows scored;
  GradientScales scales;
  const Objective* objective = nullptr;  ///< This and `sums` are null in generation.
  Sums* sums = nullptr;
  /// In a pack of preference pairs, fp32 [1, pairs]. See kernels/preference.h.
  Tensor references;
  Tensor margins;
  /// Optional. Receives the logits of `all_rows` for this tensor rank's shard of the vocabulary.
  Tensor logits;
  /// Optional, i32 [layers, experts]. Accumulates the number of tokens routed to each expert.
  Tensor expert_loads;

  Tensor sum(const std::string& name) const { return sums != nullptr ? (*sums)[name] : Tensor{}; }
};

/// One of the model's dropout layers.
class DropoutSite {
 public:
  enum class Place { embedding, attention, attention_out, mlp_out, count };

  DropoutSite(float rate, int64_t layer, Place place)
      : rate_(rate),
        site_(narrow<uint32_t>(layer * static_cast<int>(Place::count) + static_cast<int>(place))) {}

  Dropout mask(const ModelContext& context, const MicroBatch& batch) const {
    return {batch.training ? rate_ : 0, context.seed, batch.step, site_};
  }

 private:
  float rate_;
  uint32_t site_;
};

/// Numbers the samples within the micro-batch, for whatever is counted by sample.
inline TokenRows own_sample_rows(const ModelContext& context, const MicroBatch& batch) {
  const RowLayout& rows = context.rows;
  return {.first_sample = batch.first_sample,
          .samples = batch.places.samples,
          .positions = batch.places.positions.col_range(rows.first_own_row, rows.own_rows),
          .starts = batch.places.starts};
}

/// Numbers the sequences within the global batch, so that dropout does not depend on the packing.
inline TokenRows own_token_rows(const ModelContext& context, const MicroBatch& batch) {
  const TokenRows rows = own_sample_rows(context, batch);
  if (!batch.places.numbers) return rows;
  return {.samples = batch.places.numbers, .positions = rows.positions};
}

/// The same for `all_rows`.
inline TokenRows all_token_rows(const MicroBatch& batch) {
  return {batch.first_sample, batch.places.all_numbers, batch.places.positions};
}

}  // namespace weft
