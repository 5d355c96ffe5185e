#include "model/block.h"

#include <array>
#include <utility>

#include "kernels/pointwise.h"
#include "model/attention/delta_net.h"
#include "model/attention/latent_attention.h"
#include "model/attention/self_attention.h"
#include "model/keep_policy.h"
#include "model/layers/margin.h"
#include "model/layers/mlp.h"
#include "model/moe/mixture_of_experts.h"

namespace weft {
namespace {

constexpr const char* forward_regions[] = {"attention", "mlp"};
constexpr const char* backward_regions[] = {"attention backward", "mlp backward"};

}  // namespace

/// The activations that a sublayer saves. Each norm's input is the member declared before it.
struct Block::SavedSublayer {
  Buffer input;
  NormLayer::Saved input_norm;
  std::unique_ptr<Branch::Saved> branch;
  Buffer output;
  NormLayer::Saved output_norm;
  Buffer sum;
  NormLayer::Saved sum_norm;
};

struct Block::SavedBlock final : Saved {
  std::array<SavedSublayer, 2> sublayers;
};

template <class Modules, class MakeBranch>
Block::Sublayer Block::make_sublayer(ParameterTable& table, const Modules& modules,
                                     const Module& last, DropoutSite dropout,
                                     const MakeBranch& make_branch) const {
  return {
      .input_norm = optional_layer<NormLayer>(context_, table, modules.input_norm),
      .branch = make_branch(),
      // The block adds the bias of the last matrix, once the tensor ranks have summed its output.
      .bias = last.bias ? declare_residual_term(context_, table, *last.bias) : nullptr,
      .output_norm = optional_layer<NormLayer>(context_, table, modules.output_norm),
      .dropout = dropout,
      .sum_norm = optional_layer<NormLayer>(context_, table, modules.sum_norm)};
}

Block::Block(const ModelContext& context, ParameterTable& table, const BlockModules& modules,
             const RopeTables& rope_tables, Halves halves)
    : context_(context), first_half_(halves.attention ? 0 : 1) {
  const int64_t layer = modules.layer;
  const float rate = context.config.residual_dropout;
  const AttentionModules& attention = modules.attention.branch;
  const auto make_attention = [&]() -> std::unique_ptr<Branch> {
    if (attention.delta_net.conv)
      return std::make_unique<DeltaNet>(context, table, layer, attention);
    if (attention.latent_kv.up) {
      return std::make_unique<LatentAttention>(context, table, layer, attention, rope_tables);
    }
    return std::make_unique<SelfAttention>(context, table, layer, attention, rope_tables);
  };
  if (halves.attention) {
    sublayers_.push_back(make_sublayer(table, modules.attention, attention.out,
                                       {rate, layer, DropoutSite::Place::attention_out},
                                       make_attention));
  }
  if (!halves.feed_forward) return;

  // Routed experts add their own biases, because the gates scale those too.
  const FeedForwardModules& feed_forward = modules.feed_forward.branch;
  const auto make_mlp = [&]() -> std::unique_ptr<Branch> {
    if (!feed_forward.router) return std::make_unique<Mlp>(context, table, feed_forward.mlp);
    return std::make_unique<MixtureOfExperts>(context, table, layer, feed_forward);
  };
  sublayers_.push_back(make_sublayer(table, modules.feed_forward, feed_forward.mlp.out,
                                     {rate, layer, DropoutSite::Place::mlp_out}, make_mlp));
}

/// Runs the forward pass, either for the first time or as a recomputation.
Buffer Block::run(const MicroBatch& batch, Buffer x, SavedBlock& saved) const {
  for (size_t index = 0; index < sublayers_.size(); ++index) {
    const Sublayer& sublayer = sublayers_[index];
    SavedSublayer& kept = saved.sublayers[index];
    const Region region(context_.compute.device(), forward_regions[first_half_ + index]);
    kept.input = std::move(x);
    const Tensor& input = saved.sublayers[context_.config.parallel_branches ? 0 : index].input;
    const int64_t margin = sublayer.branch->takes_margin() ? margin_width(context_) : 0;
    kept.branch = sublayer.branch->forward(batch, branch_input(sublayer, input, kept, margin),
                                           std::move(kept.branch));
    // Only a norm's backward pass needs the block's output, so a recomputation can often stop here.
    const bool is_last = index + 1 == sublayers_.size();
    if (batch.replay && is_last && !sublayer.output_norm && !sublayer.sum_norm) return {};

    Epilogue epilogue{.bias = value_of(sublayer.bias),
                      .dropout = sublayer.dropout.mask(context_, batch),
                      .rows = own_token_rows(context_, batch),
                      .residual = kept.input};
    if (const float scale = context_.config.branch_scale; sublayer.output_norm || scale != 1) {
      x = sublayer.branch->finish(batch, *kept.branch, {.bias = std::exchange(epilogue.bias, {})});
      if (sublayer.output_norm) {
        kept.output = std::move(x);
        kept.output_norm = sublayer.output_norm->forward(kept.output);
        x = std::move(kept.output_norm.out);
      }
      if (scale != 1) kernels::scale(context_.compute, x, scale, x);
      x = epilogue.apply(context_, std::move(x));
    } else {
      x = sublayer.branch->finish(batch, *kept.branch, epilogue);
    }
    if (sublayer.sum_norm) {
      kept.sum = std::move(x);
      kept.sum_norm = sublayer.sum_norm->forward_in_stream(kept.sum);
      x = std::move(kept.sum_norm.out);
    }
  }
  return x;
}

/// Returns the branch's input. It runs the input norm, unless the norm's output was saved or the
/// branch fuses the norm into its fp8 cast.
kernels::Values Block::branch_input(const Sublayer& sublayer, const Tensor& input,
                                    SavedSublayer& kept, int64_t margin) const {
  if (!sublayer.input_norm) {
    // An fp32 stream has to be rounded, and the copy is saved as a norm's output would be.
    Buffer& rounded = kept.input_norm.out;
    if (!rounded) rounded = context_.copy_as(context_.dtype, input);
    return rounded ? Tensor(rounded) : input;
  }
  if (sublayer.branch->fuses(kernels::Normalized{})) {
    return sublayer.input_norm->fused(input, kept.input_norm);
  }
  if (!kept.input_norm.out)
    kept.input_norm = sublayer.input_norm->forward_with_margin(input, margin);
  return kept.input_norm.out;
}

Unit::Result Block::forward(const MicroBatch& batch, Buffer input) const {
  context_.running_batch = &batch;
  auto saved = std::make_unique<SavedBlock>();
  Buffer output = run(batch, std::move(input), *saved);

  auto& [first, second] = saved->sublayers;
  const KeepPolicy keep = keep_policy(context_, batch);
  if (!keep.products) {
    first = {.input = std::move(first.input), .branch = first.branch->take_for_replay()};
    if (second.branch) second = {.branch = second.branch->take_for_replay()};
  } else if (!keep.norm_outputs) {
    first.input_norm.out = {};
    second.input_norm.out = {};
    if (sublayers_[0].sum_norm) second.input = {};
  }
  if (context_.config.parallel_branches) second.input = {};
  for (size_t index = 0; index < sublayers_.size(); ++index) {
    if (!sublayers_[index].branch->needs_input_again()) saved->sublayers[index].input_norm.out = {};
  }
  return {std::move(output), std::move(saved)};
}

Buffer Block::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                       Buffer d_output) const {
  Stream& compute = context_.compute;
  context_.running_batch = &batch;
  auto& block = static_cast<SavedBlock&>(*saved);
  if (!keep_policy(context_, batch).products) {
    MicroBatch replay = batch;
    replay.replay = true;
    run(replay, std::move(block.sublayers[0].input), block);
  }

  const float scale = context_.config.branch_scale;
  // The gradient keeps its margin from block to block. The experts' kernels need rows without gaps.
  const int64_t margin = context_.config.moe.experts == 0 ? margin_width(context_) : 0;
  Buffer d_x = change_margin(context_, std::move(d_output),
                             context_.residual_dtype == context_.dtype ? margin : 0);
  const auto allocate_gradient = [&] {
    return allocate_with_margin(context_, d_x.rows, d_x.cols, margin);
  };
  // A parallel MLP's input gradient waits here, because attention needs `d_x` without it.
  Buffer d_parallel;
  NormLayer::Saved parallel_norm;
  for (size_t index = sublayers_.size(); index-- > 0;) {
    const Sublayer& sublayer = sublayers_[index];
    SavedSublayer kept = std::move(block.sublayers[index]);
    const Region region(compute.device(), backward_regions[first_half_ + index]);
    if (sublayer.sum_norm) {
      d_x = sublayer.sum_norm->backward(kept.sum, kept.sum_norm, std::move(d_x));
      kept.sum = {};
    }

    // From here on `d_x` is also the gradient of the residual, so it must not be overwritten.
    Operand d_branch = d_x;
    const Dropout mask = sublayer.dropout.mask(context_, batch);
    if (mask.rate != 0) {
      d_branch = allocate_gradient();
      kernels::add_branch(compute, {.branch = d_x,
                                    .dropout = mask,
                                    .rows = own_token_rows(context_, batch),
                                    .out = d_branch.rows});
    } else if (d_x.dtype != context_.dtype) {
      d_branch = allocate_gradient();
      kernels::copy(compute, d_x, d_branch.rows);
    }
    const auto take_for_writing = [&] {
      const Tensor before = d_branch.rows;
      if (before.data == d_x.data) d_branch = allocate_gradient();
      return before;
    };
    if (scale != 1) {
      const Tensor d_scaled = take_for_writing();
      kernels::scale(compute, d_scaled, scale, d_branch.rows);
    }
    if (sublayer.output_norm) {
      const Tensor d_normed = take_for_writing();
      sublayer.output_norm->backward_into(kept.output, kept.output_norm,
                                          {.d_out = d_normed, .d_x = d_branch.rows});
    }
    // The input norm's backward kernel reads `d_x` anyway, so it can sum the bias's gradient.
    Tensor d_bias = gradient_of(sublayer.bias);
    const bool is_parallel = context_.config.parallel_branches && index == 1;
    if (mask.rate != 0 || scale != 1 || is_parallel || sublayer.output_norm ||
        !sublayer.input_norm) {
      kernels::add_column_sums(compute, d_branch.rows, std::exchange(d_bias, {}));
    }

    if (!kept.input && !is_parallel) {
      kept.input = sublayers_[0].sum_norm->forward_in_stream(block.sublayers[0].sum).out;
    }
    const Tensor& input = is_parallel ? block.sublayers[0].input : kept.input;
    const kernels::Values branch_in =
        sublayer.branch->needs_input_again() ? branch_input(sublayer, input, kept, 0) : Tensor{};
    Buffer d_input = sublayer.branch->backward(batch, std::move(kept.branch), branch_in,
                                               offer_margin(std::move(d_branch)));
    if (is_parallel) {
      d_parallel = std::move(d_input);
      parallel_norm = {.statistics = std::move(kept.input_norm.statistics)};
      continue;
    }
    if (sublayer.input_norm) {
      sublayer.input_norm->backward_into(
          kept.input, kept.input_norm,
          {.d_out = d_input, .d_residual = d_x, .d_x = d_x, .residual_sums = d_bias});
    } else {
      kernels::add(compute, d_input, d_x);
    }
    if (d_parallel) {
      sublayers_[1].input_norm->backward_into(input, parallel_norm,
                                              {.d_out = d_parallel, .d_residual = d_x, .d_x = d_x});
    }
  }
  context_.postponed.run();
  return d_x;
}

}  // namespace weft
