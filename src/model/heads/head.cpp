#include "model/heads/head.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/elementwise.h"
#include "kernels/embedding.h"
#include "kernels/fused_cross_entropy.h"
#include "kernels/pointwise.h"
#include "kernels/row_weights.h"
#include "model/heads/objective.h"
#include "model/layers/sequence_parallel.h"

namespace weft {
namespace {

// Each block of logits adds to the whole weight gradient, so it needs thousands of rows to pay off.
// The extra sixteenth keeps a vocabulary that is just above a power of two from halving the rows.
constexpr int64_t logit_block_bytes = int64_t{17} << 26;

/// A block of logits, or of their gradient.
struct ScoredBlock {
  Tensor values;
  Tensor factors;  ///< If present, each row has yet to be multiplied by its own.
};

/// to[i] = from[indices[i]], or 0 where the index is -1. Both are vectors.
void pick_terms(Stream& stream, const Tensor& indices, const Tensor& from, const Tensor& to) {
  kernels::embed(stream, {indices}, from.reshaped(from.size(), 1), {}, to.reshaped(to.size(), 1));
}

}  // namespace

Head::Head(const ModelContext& context, ParameterTable& table, const HeadModules& modules)
    : context_(context),
      dense_(optional_layer<DenseLayer>(context, table, modules.dense)),
      norm_(context, table, modules.norm),
      classes_(vocabulary_shard(context.config, context.mesh)),
      linear_(context, table, vocabulary_matrix(context.config, context.mesh, modules.logits)) {
  if (modules.logits.bias)
    bias_ = &table.declare(column_parallel_bias({{&modules.logits, classes_}}));
}

Unit::Result Head::forward(const MicroBatch& batch, Buffer input) const {
  if (dense_) input = context_.convert(context_.dtype, std::move(input));
  if (!batch.training) {
    const Region region(context_.compute.device(), "head");
    transform_and_score(batch, input);
    return {};
  }
  return {.saved = std::make_unique<SavedInput>(std::move(input))};
}

Buffer Head::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                      Buffer /*d_output*/) const {
  const Region region(context_.compute.device(), "head");
  return context_.convert(context_.residual_dtype,
                          transform_and_score(batch, static_cast<SavedInput&>(*saved).input));
}

Buffer Head::transform_and_score(const MicroBatch& batch, const Tensor& own_hidden) const {
  if (!dense_) return normalise_and_score(batch, own_hidden);
  const Activation activation = context_.config.activation;
  const Buffer projected = dense_->forward(own_hidden);
  const Buffer activated = context_.allocate(projected.rows, projected.cols);
  kernels::activation_forward(context_.compute, activation, projected, activated);
  const Buffer d_activated = normalise_and_score(batch, activated);
  if (!d_activated) return {};
  kernels::activation_backward(context_.compute, activation, projected, d_activated, {});
  return dense_->backward(own_hidden, /*d_out=*/projected);
}

Buffer Head::normalise_and_score(const MicroBatch& batch, const Tensor& own_hidden) const {
  const NormLayer::Saved normed = norm_.forward(own_hidden);
  // Scaling the hidden states scales the logits, and there are far fewer of them.
  const float scale = context_.config.logit_scale;
  if (scale != 1) kernels::scale(context_.compute, normed.out, scale, normed.out);
  Buffer gradient = score(batch, normed.out);
  if (scale != 1) kernels::scale(context_.compute, gradient, scale, gradient);
  if (gradient) gradient = norm_.backward(own_hidden, normed, std::move(gradient));
  return gradient;
}

Buffer Head::score(const MicroBatch& batch, const Tensor& own_hidden) const {
  Stream& compute = context_.compute;
  const RowLayout& rows = context_.rows;
  const auto fitting_rows = static_cast<uint64_t>(
      std::max<int64_t>(logit_block_bytes / (classes_.padded * size_of(context_.dtype)), 1));
  const int64_t block_rows =
      std::min(rows.all_rows, static_cast<int64_t>(std::bit_floor(fitting_rows)));

  Pending<Operand> gathered = gather_rows(context_, own_hidden);
  const ScoredRows& scored = batch.scored;
  Buffer d_hidden;
  PendingRows d_own;
  if (batch.training || scored.rows) d_hidden = context_.allocate(rows.all_rows, own_hidden.cols);
  // The second row of these serves the scored rows, if they are picked out.
  const auto allocate_terms = [&] {
    return compute.allocate(DType::fp32, scored.rows ? 2 : 1, rows.all_rows);
  };
  const Buffer all_losses = allocate_terms();
  const Buffer block = context_.allocate(block_rows, classes_.padded);
  const float cap = context_.config.logit_cap;
  const Buffer uncapped = cap != 0 ? context_.allocate(block.rows, block.cols) : Buffer();

  std::optional<kernels::FusedCrossEntropy> fused;
  if (may_fuse(batch)) fused.emplace(compute, block);

  // To pick the scored rows out takes no more memory, because the two buffers swap their roles.
  const bool picks = scored.rows && scored.rows.size() < rows.all_rows;
  const Tensor labels = picks ? scored.labels : batch.labels;
  const int64_t end = labels.size();
  const auto picked = [&](const Tensor& terms) {
    return terms.row_range(picks ? 1 : 0, 1).col_range(0, end);
  };
  const Tensor losses = picked(all_losses);
  Tensor hidden = gathered.get().rows;
  Tensor d_x = d_hidden;
  if (picks) {
    std::swap(hidden, d_x);
    kernels::embed(compute, {scored.rows}, d_x, {}, hidden.row_range(0, end));
  }

  // Unless `scale` is 0, this leaves the gradient of the logits in their place.
  const auto score_block = [&](int64_t first, float scale) {
    const int64_t count = std::min(block_rows, end - first);
    const Tensor logits = block.row_range(0, count);
    const Tensor x = hidden.row_range(first, count);
    const kernels::Logits labelled{logits, classes_.first, classes_.count,
                                   labels.col_range(first, count)};
    // All tensor ranks see the same rows, so the first counts their z-loss.
    const bool counts_z = batch.scales.logit_z != 0 && context_.tensor_ranks.rank() == 0;
    const Buffer z_terms = counts_z ? compute.allocate(DType::fp32, 1, count) : Buffer();
    const kernels::CrossEntropy result{
        {}, losses.col_range(first, count), scale, batch.scales.logit_z, z_terms};
    Tensor factors;
    if (fused && fused->suits(x, linear_.plain_weights(), logits)) {
      factors = fused->run(x, linear_.plain_weights(), labelled, result);
    } else {
      const Tensor products = uncapped ? uncapped.row_range(0, count) : logits;
      linear_.forward(x, products, value_of(bias_));
      if (uncapped) kernels::soft_cap(compute, products, cap, logits);
      if (batch.logits) {
        kernels::copy(compute, logits.col_range(0, classes_.count),
                      batch.logits.row_range(first, count));
      }
      cross_entropy(labelled, result);
      if (uncapped && scale != 0) kernels::soft_cap_backward(compute, products, cap, logits);
    }
    if (counts_z) kernels::add_sum(compute, z_terms, batch.sum("z_loss"));
    return ScoredBlock{logits, factors};
  };
  const auto apply_objective = [&](const Tensor& weights) {
    if (picks) pick_terms(compute, scored.slots, losses, all_losses.row_range(0, 1));
    batch.objective->apply(context_, batch, all_losses.row_range(0, 1), weights);
  };

  Buffer weights;
  ScoredBlock only_block;  // If the logits are one block, they need not be computed twice.
  if (batch.training && batch.objective->weighs_rows()) {
    if (end <= block_rows) only_block = score_block(0, batch.scales.task);
    for (int64_t first = 0; first < end && !only_block.values; first += block_rows)
      score_block(first, 0);
    weights = allocate_terms();
    apply_objective(weights.row_range(0, 1));
    if (picks) pick_terms(compute, scored.rows, weights.row_range(0, 1), picked(weights));
  }
  const auto send_gradient = [&] {
    d_own = reduce_scatter_rows(context_, std::exchange(d_hidden, {}));
  };
  for (int64_t first = 0; first < end; first += block_rows) {
    const auto [logits, factors] =
        only_block.values ? only_block : score_block(first, batch.scales.task);
    if (!batch.training) continue;
    const int64_t count = logits.rows;
    if (weights) kernels::weigh_rows(compute, picked(weights).col_range(first, count), logits);
    linear_.input_gradient(logits, d_x.row_range(first, count));
    if (factors) {
      // Scaling these two scales both gradients. Only the weight gradient still reads `hidden`.
      kernels::weigh_rows(compute, factors, d_x.row_range(first, count));
      if (linear_.trains()) kernels::weigh_rows(compute, factors, hidden.row_range(first, count));
    }
    if (first + count == end && !picks) send_gradient();
    linear_.add_weight_gradient(hidden.row_range(first, count), logits);
    kernels::add_column_sums(compute, logits, gradient_of(bias_));
  }
  if (batch.training && picks) {
    kernels::embed(compute, {scored.slots}, d_x.row_range(0, end), {}, d_hidden);
    send_gradient();
  }
  if (batch.objective != nullptr && !weights) apply_objective({});
  return d_own.take();
}

bool Head::may_fuse(const MicroBatch& batch) const {
  return batch.training && !batch.objective->weighs_rows() && !batch.logits && bias_ == nullptr &&
         context_.config.logit_cap == 0 && context_.tensor_ranks.size() == 1;
}

void Head::cross_entropy(const kernels::Logits& logits, kernels::CrossEntropy result) const {
  Stream& compute = context_.compute;
  if (context_.tensor_ranks.size() == 1) return kernels::cross_entropy(compute, logits, result);
  const Buffer summary =
      compute.allocate(DType::fp32, logits.values.rows, kernels::logit_summary_size);
  kernels::summarize_logits(compute, logits, summary);
  Pending<Operand> summaries = gather_rows(context_, summary);
  result.summaries = summaries.get().rows;
  kernels::cross_entropy(compute, logits, result);
}

}  // namespace weft
