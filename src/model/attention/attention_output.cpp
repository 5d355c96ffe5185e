#include "model/attention/attention_output.h"

#include <utility>

#include "kernels/elementwise.h"
#include "kernels/gates.h"
#include "model/keep_policy.h"
#include "model/layers/margin.h"

namespace weft {
namespace {

Parameter* declare_sinks(ParameterTable& table, const Module& sinks, const HeadShard& heads) {
  if (!sinks) return nullptr;
  return &table.declare(sharded_vector(sinks.weight, head_range(heads.first_head, heads.heads, 1)));
}

}  // namespace

Buffer KeptProjection::forward(const MicroBatch& batch, const Tensor& input, Operand& cast,
                               const Epilogue& epilogue) const {
  const bool is_kept = keep_policy(context_, batch).attention_cast && out_.linear().trains();
  cast = offer_margin(out_.linear().input_source().make(input, along_for_input(is_kept)));
  out_.linear().prepare_input(cast);
  Buffer sum = out_.forward(cast, epilogue);
  cast.keep_if(is_kept);
  return sum;
}

Buffer KeptProjection::backward(const Tensor& input, Operand cast, Operand d_output) const {
  const Linear& last = out_.linear();
  if (!cast && last.trains()) {
    cast = last.input_source().make(input, Along::columns);
  }
  Operand d_out = out_.gradient(std::move(d_output));
  last.prepare_gradient(d_out);
  add_weight_gradient_soon(context_, last, std::move(cast), d_out);
  Buffer d_input = allocate_with_margin(context_, input.rows, input.cols, margin_of(input));
  last.input_gradient(d_out, d_input);
  return d_input;
}

AttentionOutput::AttentionOutput(const ModelContext& context, ParameterTable& table, int64_t layer,
                                 const AttentionModules& modules, const HeadShard& heads)
    : context_(context),
      attention_(context, heads, layer, declare_sinks(table, modules.sinks, heads)),
      out_(context, table, modules.out,
           head_range(heads.first_head, heads.heads, context.config.value_size())) {}

AttentionOutput::Saved AttentionOutput::attend(const MicroBatch& batch, const kernels::Qkv& in,
                                               const Tensor& gates) const {
  const ModelConfig& config = context_.config;
  const int64_t width = in.q.cols / config.head_size * config.value_size();
  const int64_t margin = margin_width(context_);
  Saved saved{.attended = allocate_with_zero_padding(context_, width, margin)};
  saved.attention = attention_.forward(batch, in, token_rows(context_, saved.attended));
  if (gates) {
    saved.gated = allocate_with_zero_padding(context_, width, margin);
    kernels::gate_elements(context_.compute, kernels::Gate::sigmoid, gates,
                           token_rows(context_, saved.attended), token_rows(context_, saved.gated));
  }
  return saved;
}

Buffer AttentionOutput::project(const MicroBatch& batch, Saved& saved,
                                const Epilogue& epilogue) const {
  return out_.forward(batch, saved.projected(), saved.cast, epilogue);
}

Buffer AttentionOutput::project_backward(Saved& saved, Operand d_output, const Tensor& gates,
                                         const Tensor& d_gates) const {
  Buffer gradient = out_.backward(saved.projected(), std::move(saved.cast), std::move(d_output));
  if (gates) {
    kernels::gate_elements_backward(context_.compute, kernels::Gate::sigmoid, gates,
                                    token_rows(context_, saved.attended),
                                    token_rows(context_, gradient), d_gates);
  }
  return gradient;
}

void AttentionOutput::attend_backward(const MicroBatch& batch, const Saved& saved,
                                      const kernels::Qkv& in, Buffer d_attended,
                                      const kernels::Qkv& d_in) const {
  attention_.backward(batch, saved.attention, in, token_rows(context_, saved.attended),
                      token_rows(context_, d_attended), d_in);
  d_attended = {};
}

Buffer allocate_with_zero_padding(const ModelContext& context, int64_t cols, int64_t margin) {
  const RowLayout& rows = context.rows;
  Buffer buffer = allocate_with_margin(context, rows.all_rows, cols, margin);
  kernels::fill(context.compute, 0,
                buffer.row_range(rows.token_rows, rows.all_rows - rows.token_rows));
  return buffer;
}

}  // namespace weft
