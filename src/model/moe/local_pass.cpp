#include <utility>

#include "kernels/routing.h"
#include "model/keep_policy.h"
#include "model/moe/expert_pass.h"

namespace weft {
namespace {

class LocalPass final : public ExpertPass {
 public:
  LocalPass(const ModelContext& context, const Experts& experts, int64_t layer,
            const Tensor& choices)
      : context_(context),
        experts_(experts),
        layer_(layer),
        slots_(context.compute.allocate(DType::i32, choices.rows, choices.cols)),
        offsets_(context.compute.allocate(DType::i32, 1, context.config.moe.experts + 1)) {
    kernels::sort_by_expert(context.compute, choices, slots_, offsets_);
  }

  const Tensor& slots() const override { return slots_; }

  void forward(const MicroBatch& batch, const Tensor& input, const Meanwhile& meanwhile) override {
    places_ = experts_.place_slots(batch, slots_);
    Operand sorted = permute(input);
    meanwhile();
    saved_ = experts_.expand(std::move(sorted), keep_policy(context_, batch).expert_inputs,
                             /*contracts=*/true);
    results_ = experts_.contract(saved_);
  }

  Buffer& results() override { return results_; }

  void drop_activations() override {
    saved_ = {};
    results_ = {};
  }

  Gradients backward(const MicroBatch& batch, const Tensor& input, Buffer d_results,
                     const Meanwhile& meanwhile) override {
    meanwhile();
    Gradients gradients;
    if (experts_.gives_dots()) {
      gradients.dot_storage = context_.compute.allocate(DType::fp32, slots_.size(), 1);
      gradients.dots = gradients.dot_storage;
    }
    Operand d_expanded;
    add_weight_gradients(batch, 0, [&] {
      d_expanded = experts_.backward_to_expanded(std::move(saved_.expanded), std::move(d_results),
                                                 gradients.dots);
    });
    Operand sorted = std::move(saved_.input);
    if (!sorted && experts_.first().trains()) sorted = permute(input);
    gradients.d_slots = context_.allocate(slots_.size(), input.cols);
    experts_.first().input_gradient(d_expanded, gradients.d_slots);
    add_weight_gradients(batch, 1, [&] {
      experts_.first().add_weight_gradient(std::move(sorted), std::move(d_expanded));
    });
    return gradients;
  }

 private:
  Operand permute(const Tensor& input) const {
    Buffer sorted = context_.allocate(slots_.size(), input.cols);
    kernels::permute(context_.compute, slots_, input, sorted);
    Arena& arena = context_.compute.device().arena(Space::device);
    return {std::move(sorted), {offsets_, &arena, slots_.size(), places_}};
  }

  /// The matrices take turns to wait for the next micro-batch, so that only half of them hold their
  /// operands at any time.
  void add_weight_gradients(const MicroBatch& batch, int matrix,
                            const std::function<void()>& work) const {
    if (!context_.pairs_expert_gradients) return work();
    WeightGradients::Products products;
    context_.weight_gradients.collect(products, work);
    const int64_t later = batch.later_micro_batches;
    context_.weight_gradients.run_in_pairs(std::move(products),
                                           later > 0 && (later + layer_ + matrix) % 2 == 1);
  }

  const ModelContext& context_;
  const Experts& experts_;
  int64_t layer_;
  Buffer slots_;
  Buffer offsets_;
  Buffer places_;
  Experts::Saved saved_;
  Buffer results_;
};

}  // namespace

std::unique_ptr<ExpertPass> start_local_pass(const ModelContext& context, const Experts& experts,
                                             int64_t layer, const Tensor& choices) {
  return std::make_unique<LocalPass>(context, experts, layer, choices);
}

}  // namespace weft
