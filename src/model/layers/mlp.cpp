#include "model/layers/mlp.h"

#include <utility>

#include "model/keep_policy.h"
#include "model/layers/activation_layer.h"
#include "model/layers/margin.h"

namespace weft {
namespace {

struct SavedMlp final : Branch::Saved {
  SavedActivation activation;
};

/// In a matrix that is fused on disk, the up projection follows the gate.
std::vector<OutputShard> gate_and_up(const MlpModules& modules, const ShardRange& shard) {
  std::vector<OutputShard> shards = output_shards(modules.in, shard);
  const int64_t width = modules.out.inputs();
  if (modules.in[0].outputs() > width) {
    shards.push_back({modules.in.data(), {width + shard.first, shard.count, shard.padded}});
  }
  return shards;
}

}  // namespace

Mlp::Mlp(const ModelContext& context, ParameterTable& table, const MlpModules& modules)
    : context_(context),
      shard_(shard_range(modules.out.inputs(), context.mesh)),
      in_(context, table, {{.shards = gate_and_up(modules, shard_)}},
          RowParts::for_mlp(context, shard_.padded), margin_width(context)),
      out_(context, table, modules.out, shard_, RowParts::for_mlp(context, shard_.padded)) {}

std::unique_ptr<Mlp::Saved> Mlp::forward(const MicroBatch& batch, const kernels::Values& input,
                                         std::unique_ptr<Saved> /*replayed*/) const {
  auto kept = std::make_unique<SavedMlp>();
  auto& [expanded, activated] = kept->activation;
  const Linear& last = out_.linear();
  // The activation function is fused into the fp8 cast after it, or else into the GEMM before it.
  if (last.input_source().fuses(kernels::Activated{})) {
    expanded = in_.forward(input);
    const bool is_kept = keep_policy(context_, batch).activations && last.trains();
    activated = activate(context_, expanded, last, along_for_input(is_kept));
  } else {
    activated = offer_margin(allocate_with_margin(context_, context_.rows.all_rows, last.inputs(),
                                                  margin_width(context_)));
    expanded = offer_margin(in_.forward(input, activated.rows));
  }
  return kept;
}

Buffer Mlp::finish(const MicroBatch& batch, Saved& saved, const Epilogue& epilogue) const {
  Operand& activated = static_cast<SavedMlp&>(saved).activation.activated;
  out_.linear().prepare_input(activated);
  Buffer sum = out_.forward(activated, epilogue);
  activated.keep_if(keep_policy(context_, batch).activations && out_.linear().trains());
  return sum;
}

Buffer Mlp::backward(const MicroBatch& /*batch*/, std::unique_ptr<Saved> saved,
                     const kernels::Values& input, Operand d_output) const {
  ActivationBackward activation(context_, in_.linear(), in_.bias_gradient(),
                                std::move(static_cast<SavedMlp&>(*saved).activation),
                                out_.linear());
  auto [d_out, d_activated] = out_.gradients(std::move(d_output), activation.fused_pass());
  const Operand d_expanded = activation.run(std::move(d_out), std::move(d_activated));
  return in_.backward(input, d_expanded);
}

}  // namespace weft
