#include "model/heads/classifier.h"

#include "kernels/classification.h"
#include "kernels/cross_entropy.h"
#include "kernels/elementwise.h"
#include "kernels/embedding.h"

namespace weft {
namespace {

/// Row i of the result is row `indices[i]` of `rows`, or zeros where that is -1.
Buffer pick_rows(const ModelContext& context, const Tensor& rows, const Tensor& indices) {
  Buffer picked = context.compute.allocate(rows.dtype, indices.size(), rows.cols);
  kernels::embed(context.compute, {indices}, rows, {}, picked);
  return picked;
}

}  // namespace

Classifier::Classifier(const ModelContext& context, ParameterTable& table,
                       const HeadModules& modules)
    : context_(context),
      final_norm_(optional_layer<NormLayer>(context, table, modules.norm)),
      pooler_(optional_layer<DenseLayer>(context, table, modules.dense)),
      classifier_(context, table, modules.logits),
      // This dropout is numbered as if it belonged to a layer after the last block.
      dropout_(context.config.classifier_dropout, std::ssize(context.config.layers),
               DropoutSite::Place::embedding) {}

Unit::Result Classifier::forward(const MicroBatch& batch, Buffer input) const {
  const Region region(context_.compute.device(), "head");
  Buffer rows = pick_rows(context_, input, batch.pooled.rows);
  if (pooler_) rows = context_.convert(context_.dtype, std::move(rows));
  if (batch.training) return {.saved = std::make_unique<SavedInput>(std::move(rows))};
  classify(batch, rows);
  return {};
}

Buffer Classifier::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                            Buffer /*d_output*/) const {
  const Region region(context_.compute.device(), "head");
  Buffer d_rows = classify(batch, static_cast<SavedInput&>(*saved).input);
  return pick_rows(context_, context_.convert(context_.residual_dtype, std::move(d_rows)),
                   batch.pooled.samples);
}

Buffer Classifier::classify(const MicroBatch& batch, const Tensor& x) const {
  if (final_norm_) {
    const NormLayer::Saved normed = final_norm_->forward(x);
    Buffer gradient = score(batch, normed.out);
    return gradient ? final_norm_->backward(x, normed, std::move(gradient)) : Buffer();
  }
  const Buffer pooled = pooler_->forward(x);
  kernels::tanh_forward(context_.compute, pooled);
  const Buffer features = context_.allocate(pooled.rows, pooled.cols);
  drop_out(batch, pooled, features);
  const Buffer gradient = score(batch, features);
  if (!gradient) return {};
  drop_out(batch, gradient, gradient);
  kernels::tanh_backward(context_.compute, pooled, gradient);
  return pooler_->backward(x, gradient);
}

Buffer Classifier::score(const MicroBatch& batch, const Tensor& features) const {
  Stream& compute = context_.compute;
  const Buffer logits = classifier_.forward(features);
  const Buffer terms = compute.allocate(DType::fp32, 1, logits.rows);
  if (!batch.training) {
    kernels::mark_correct(compute, logits, batch.pooled.classes, terms);
    kernels::add_sum(compute, terms, batch.sum("accuracy"));
  }
  kernels::cross_entropy(compute, {logits, 0, logits.cols, batch.pooled.classes},
                         {.losses = terms, .gradient_scale = batch.scales.task});
  kernels::add_sum(compute, terms, batch.sum("loss"));
  return batch.training ? classifier_.backward(features, logits) : Buffer();
}

void Classifier::drop_out(const MicroBatch& batch, const Tensor& from, const Tensor& to) const {
  kernels::add_branch(context_.compute, {.branch = from,
                                         .dropout = dropout_.mask(context_, batch),
                                         .rows = {.samples = batch.pooled.numbers,
                                                  .positions = batch.pooled.positions},
                                         .out = to});
}

}  // namespace weft
