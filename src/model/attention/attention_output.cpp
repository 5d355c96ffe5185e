#include "model/attention/attention_output.h"

#include <utility>

#include "kernels/elementwise.h"
#include "model/keep_policy.h"

namespace weft {
namespace {

Parameter* declare_sinks(ParameterTable& table, const Module& sinks, const HeadShard& heads) {
  if (!sinks) return nullptr;
  return &table.declare(sharded_vector(sinks.weight, head_range(heads.first_head, heads.heads, 1)));
}

}  // namespace

AttentionOutput::AttentionOutput(const ModelContext& context, ParameterTable& table, int64_t layer,
                                 const AttentionModules& modules, const HeadShard& heads)
    : context_(context),
      attention_(context, heads, layer, declare_sinks(table, modules.sinks, heads)),
      out_(context, table, modules.out,
           head_range(heads.first_head, heads.heads, context.config.value_size())) {}

AttentionOutput::Saved AttentionOutput::attend(const MicroBatch& batch,
                                               const kernels::Qkv& in) const {
  Saved saved{.attended = allocate_with_zero_padding(context_, out_.linear().inputs())};
  saved.attention = attention_.forward(batch, in, token_rows(context_, saved.attended));
  return saved;
}

Buffer AttentionOutput::project(const MicroBatch& batch, Saved& saved,
                                const Epilogue& epilogue) const {
  const bool is_kept = keep_policy(context_, batch).attention_cast && out_.linear().trains();
  saved.projected = out_.linear().input_source().make(saved.attended, along_for_input(is_kept));
  out_.linear().prepare_input(saved.projected);
  Buffer sum = out_.forward(saved.projected, epilogue);
  saved.projected.keep_if(is_kept);
  return sum;
}

Buffer AttentionOutput::project_backward(Saved& saved, Operand d_output) const {
  const Linear& last = out_.linear();
  if (!saved.projected && last.trains()) {
    saved.projected = last.input_source().make(saved.attended, Along::columns);
  }
  Operand d_out = out_.gradient(std::move(d_output));
  last.prepare_gradient(d_out);
  add_weight_gradient_soon(context_, last, std::move(saved.projected), d_out);
  Buffer d_attended = context_.allocate(saved.attended.rows, saved.attended.cols);
  last.input_gradient(d_out, d_attended);
  return d_attended;
}

void AttentionOutput::attend_backward(const MicroBatch& batch, const Saved& saved,
                                      const kernels::Qkv& in, Buffer d_attended,
                                      const kernels::Qkv& d_in) const {
  attention_.backward(batch, saved.attention, in, token_rows(context_, saved.attended),
                      token_rows(context_, d_attended), d_in);
  d_attended = {};
}

Buffer allocate_with_zero_padding(const ModelContext& context, int64_t cols) {
  const RowLayout& rows = context.rows;
  Buffer buffer = context.allocate(rows.all_rows, cols);
  kernels::fill(context.compute, 0,
                buffer.row_range(rows.token_rows, rows.all_rows - rows.token_rows));
  return buffer;
}

}  // namespace weft
