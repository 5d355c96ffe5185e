#include "model/attention/rope.h"

#include <cmath>
#include <vector>

namespace weft {
namespace {

Buffer make_rope_table(const ModelContext& context, const RotaryConfig& rotary, float growth) {
  if (rotary.frequencies.empty()) return {};
  const int64_t length = context.longest_sequence;
  // The choice depends on no batch, because then it would depend on the layout.
  const bool is_long = !rotary.long_frequencies.empty() && length > rotary.original_length;
  const std::vector<float>& frequencies = is_long ? rotary.long_frequencies : rotary.frequencies;
  const int64_t pairs = std::ssize(frequencies);
  Buffer table = context.compute.allocate(DType::fp32, length, 2 * pairs);
  if (context.compute.device().dry()) return table;

  std::vector<float> values(table.size());
  for (int64_t row = 0; row < table.rows; ++row) {
    const int64_t laps = growth != 0 ? row / rotary.original_length : 0;
    const float amplitude = rotary.amplitude * (1 + growth * std::log1p(static_cast<float>(laps)));
    for (int64_t pair = 0; pair < pairs; ++pair) {
      // The angle is rounded to fp32, as it was when pretrained models learned it.
      const float angle = static_cast<float>(row) * frequencies[pair];
      values[row * table.cols + pair] = std::cos(angle) * amplitude;
      values[row * table.cols + pairs + pair] = std::sin(angle) * amplitude;
    }
  }
  context.compute.transfer(Tensor::over(values.data(), DType::fp32, table.rows, table.cols), table);
  context.compute.synchronize();
  return table;
}

}  // namespace

RopeTables::RopeTables(const ModelContext& context)
    : main(make_rope_table(context, context.config.rotary, 0)),
      local(make_rope_table(context, context.config.local_rotary, 0)) {
  const RotaryConfig& rotary = context.config.rotary;
  if (rotary.query_growth != 0) queries = make_rope_table(context, rotary, rotary.query_growth);
}

RopeLayer::RopeLayer(const ModelContext& context, const RopeTables& tables, int64_t layer)
    : context_(context) {
  const ModelConfig& config = context.config;
  const Rope kind = config.layers[layer].rope;
  if (kind == Rope::none) return;
  keys_ = kind == Rope::local ? tables.local : tables.main;
  queries_ = kind == Rope::main && tables.queries ? Tensor(tables.queries) : keys_;
  key_part_ = query_part_ = {config.head_size, 0, config.rotary.interleaved};
  if (config.latent.kv_rank == 0) return;
  // Here the keys are only the part that all heads share.
  key_part_.head_size = keys_.cols;
  query_part_.first = config.head_size - keys_.cols;
}

void RopeLayer::rotate(const MicroBatch& batch, kernels::Rotation direction, const Tensor& queries,
                       const Tensor& keys) const {
  if (!keys_) return;
  const auto turn = [&](const Tensor& table, const kernels::RotaryPart& part, const Tensor& heads) {
    kernels::rotate_part(context_.compute, direction, table,
                         batch.places.positions.col_range(0, heads.rows), part, heads);
  };
  Tensor both = queries;
  both.cols += keys.cols;
  if (queries_.data == keys_.data && both.stride == keys.stride && both.cols <= both.stride &&
      both.col_range(queries.cols, keys.cols).data == keys.data) {
    return turn(keys_, key_part_, both);
  }
  turn(queries_, query_part_, queries);
  turn(keys_, key_part_, keys);
}

Tensor RopeLayer::plain_table() const {
  const bool is_plain = queries_.data == keys_.data && keys_.cols == query_part_.head_size &&
                        !query_part_.interleaved;
  return is_plain ? keys_ : Tensor{};
}

}  // namespace weft
