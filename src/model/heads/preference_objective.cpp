#include "model/heads/preference_objective.h"

#include "kernels/embedding.h"
#include "kernels/preference.h"
#include "model/layers/sequence_parallel.h"

namespace weft {

void PreferenceObjective::apply(const ModelContext& context, const MicroBatch& batch,
                                const Tensor& losses, const Tensor& weights) const {
  Stream& compute = context.compute;
  const kernels::Lookup segments{batch.places.segments};
  // The buffers have the size of the fullest pack, so that every step places them as the dry run.
  const int64_t most = batch.places.segment_numbers.size();
  const Buffer by_segment = compute.allocate(DType::fp32, 2, most);
  const Buffer all_terms = compute.allocate(DType::fp32, 3, most / 2);
  const Tensor sums = by_segment.row_range(0, 1);
  const Tensor slopes = by_segment.row_range(1, 1);
  kernels::fill(compute, 0, by_segment);
  kernels::embed_backward(compute, segments, -1, losses.reshaped(losses.size(), 1),
                          sums.reshaped(most, 1));
  all_reduce_now(context, context.context_ranks, sums);

  const int64_t pairs = batch.references.size();
  const Tensor terms = all_terms.col_range(0, pairs);
  kernels::preference_loss(compute, {.beta = beta_,
                                     .losses = sums.col_range(0, 2 * pairs),
                                     .references = batch.references,
                                     .margins = batch.margins,
                                     .terms = terms,
                                     .weights = slopes.col_range(0, 2 * pairs)});
  if (weights) {
    kernels::embed(compute, segments, slopes.reshaped(most, 1), {},
                   weights.reshaped(weights.size(), 1));
  }
  // All tensor and context ranks now have the same terms, so only the first of them counts them.
  const bool counts = context.mesh.tensor_rank() == 0 && context.mesh.context_rank() == 0;
  int64_t row = 0;
  for (const char* name : {"loss", "reward_margin", "reward_accuracy"}) {
    kernels::add_sum(compute, terms.row_range(row++, 1).col_range(0, counts ? pairs : 0),
                     batch.sum(name));
  }
}

}  // namespace weft
