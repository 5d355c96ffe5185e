// What every layer needs to know: about this rank, and about the micro-batch in hand.
#pragma once

#include "architecture/config.h"
#include "kernels/device.h"
#include "kernels/random.h"
#include "memory/options.h"
#include "model/layers/weight_gradients.h"
#include "model/sums.h"
#include "parallel/communicator.h"
#include "parallel/mesh.h"

namespace weft {

/// How a micro-batch's tokens become rows. A context rank takes one slice of every sample; its
/// tensor ranks each own an equal run of those rows. Both splits are padded to divide.
struct RowLayout {
  RowLayout(const Mesh& mesh, int64_t micro_batch, int64_t sequence_length)
      : samples(micro_batch),
        length(sequence_length),
        sample_rows(divide_up(length, mesh.layout().context)),
        first_position(sample_rows * mesh.context_rank()),
        token_rows(samples * sample_rows),
        own_rows(divide_up(token_rows, mesh.layout().tensor)),
        first_own_row(own_rows * mesh.tensor_rank()),
        all_rows(own_rows * mesh.layout().tensor) {}

  /// The position in its sample of one of `all_rows`, or -1 for padding.
  int64_t position(int64_t row) const {
    const int64_t position = first_position + row % sample_rows;
    return row < token_rows && position < length ? position : -1;
  }

  int64_t samples;
  int64_t length;
  int64_t sample_rows;
  int64_t first_position;
  int64_t token_rows;
  int64_t own_rows;  ///< Between blocks, and wherever no matrix is sharded.
  int64_t first_own_row;
  int64_t all_rows;  ///< Inside the sharded matrices.
  /// In generation: the tokens before these rows, whose keys and values are in the KvCache.
  int64_t cached = 0;
};

class ExpertPool;
class KvCache;
class Objective;

/// Fixed for the life of a model, except that generation moves `rows` along its one sample.
struct ModelContext {
  const ModelConfig& config;
  Mesh mesh;
  RowLayout rows;
  DType dtype;
  bool fp8 = false;                ///< The blocks' matrix products take fp8 factors.
  bool keeps_fp8_weights = false;  ///< They are then cast once a step, and not for each product.
  Recompute recompute;
  uint64_t seed;
  Stream& compute;
  Stream& link;  ///< Carries activations between ranks.
  Communicator& tensor_ranks;
  Communicator& context_ranks;
  Communicator& sample_ranks;  ///< This rank alone in a model without experts.
  Communicator& dispatch_ranks;
  /// Without one, rows that are sent to this rank's experts get room for the worst routing.
  ExpertPool* expert_pool = nullptr;
  KvCache* kv_cache = nullptr;  ///< Only in generation.
  mutable WeightGradients weight_gradients{compute};

  Buffer allocate(int64_t row_count, int64_t cols) const {
    return compute.allocate(dtype, row_count, cols);
  }
};

/// What backward starts from: for each loss, the loss scale and its coefficient over the number of
/// its terms in the global batch. Gradients are so plain sums.
struct GradientScales {
  float task = 0;
  float balance = 0;
  float z = 0;
};

/// The one token by which each sample is classified. All three are i32, with -1 for none.
struct PooledTokens {
  Tensor rows;     ///< For each sample: which of this rank's own rows it is, if any.
  Tensor classes;  ///< For each sample that has such a row: its label.
  Tensor samples;  ///< For each own row: the sample that it stands for, if any.
};

struct MicroBatch {
  bool training = true;
  bool replay = false;  ///< Of a forward pass, under full recomputation.
  int64_t step = 0;
  int64_t first_sample = 0;  ///< In the global batch.
  Tensor tokens;             ///< i32, one for each of `all_rows`; -1 is padding.
  Tensor labels;             ///< Likewise. For classification, `pooled` has them instead.
  Tensor token_types;        ///< i32, one for each own row, if the model has any.
  Tensor lengths;            ///< i32, each sample's real tokens, if the model is bidirectional.
  PooledTokens pooled;
  GradientScales scales;
  const Objective* objective = nullptr;  ///< Generation has neither of these two.
  Sums* sums = nullptr;
  Tensor logits;  ///< Optional: receives `all_rows` of this tensor rank's shard of the vocabulary.
  Tensor
      expert_loads;  ///< Optional, and added to: i32 [layers, experts], the rows that chose each.

  Tensor sum(const std::string& name) const { return sums != nullptr ? (*sums)[name] : Tensor{}; }
};

/// One of the model's dropouts.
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

inline TokenRows own_token_rows(const ModelContext& context, const MicroBatch& batch) {
  const RowLayout& rows = context.rows;
  return {batch.first_sample, rows.first_position, rows.sample_rows, rows.first_own_row};
}

}  // namespace weft
