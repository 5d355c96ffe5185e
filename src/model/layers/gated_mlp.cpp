#include "model/layers/gated_mlp.h"

#include <utility>

#include "kernels/gates.h"

namespace weft {
namespace {

struct SavedGatedMlp final : Branch::Saved {
  std::unique_ptr<Saved> mlp;
  Buffer ungated;
  Buffer logits;
};

}  // namespace

GatedMlp::GatedMlp(const ModelContext& context, ParameterTable& table, const MlpModules& mlp,
                   const Module& gate)
    : context_(context), mlp_(context, table, mlp), gate_(context, table, gate) {
  expect(!mlp.out.bias, "no bias before a gate");
}

// The gate's gradient needs the MLP's output, so even a recomputation runs all of the MLP.
std::unique_ptr<Branch::Saved> GatedMlp::forward(const MicroBatch& batch,
                                                 const kernels::Values& input,
                                                 std::unique_ptr<Saved> /*replayed*/) const {
  auto kept = std::make_unique<SavedGatedMlp>();
  kept->mlp = mlp_.forward(batch, input, nullptr);
  kept->ungated = mlp_.finish(batch, *kept->mlp, {});
  kept->logits = gate_.forward(std::get<Tensor>(input));
  return kept;
}

Buffer GatedMlp::finish(const MicroBatch& /*batch*/, Saved& saved, const Epilogue& epilogue) const {
  const auto& kept = static_cast<SavedGatedMlp&>(saved);
  Buffer out = context_.allocate(kept.ungated.rows, kept.ungated.cols);
  kernels::gate_rows(context_.compute, kept.logits, kept.ungated, out);
  return epilogue.apply(context_, std::move(out));
}

Buffer GatedMlp::backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                          const kernels::Values& input, Operand d_output) const {
  Stream& compute = context_.compute;
  auto& kept = static_cast<SavedGatedMlp&>(*saved);
  Buffer d_logits = compute.allocate(DType::fp32, kept.logits.rows, 1);
  kernels::gate_rows_backward(compute, kept.logits, kept.ungated, d_output.rows, d_logits);
  Buffer d_ungated = std::move(kept.ungated);
  kernels::gate_rows(compute, kept.logits, d_output.rows, d_ungated);
  Buffer d_input = mlp_.backward(batch, std::move(kept.mlp), input, std::move(d_ungated));
  return gate_.backward(std::get<Tensor>(input),
                        context_.convert(context_.dtype, std::move(d_logits)), std::move(d_input));
}

std::unique_ptr<Branch> shared_experts(const ModelContext& context, ParameterTable& table,
                                       const FeedForwardModules& modules) {
  if (!modules.mlp.out) return nullptr;
  if (!modules.shared_gate) return std::make_unique<Mlp>(context, table, modules.mlp);
  return std::make_unique<GatedMlp>(context, table, modules.mlp, modules.shared_gate);
}

}  // namespace weft
