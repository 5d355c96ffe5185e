#include "model/layers/operand.h"

#include <algorithm>

#include "model/context.h"

namespace weft {
namespace {

void require_fp8_shapes(const ModelContext& context, const ParameterSpec& weight) {
  constexpr int64_t unit = kernels::fp8_unit;
  if (weight.rows % unit != 0 || weight.cols % unit != 0) {
    refuse(
        "train.precision = fp8 needs matrices whose sides are multiples of {}, but a rank's matrix "
        "for {} is {} x {}. Use bf16{}",
        unit, weight.parts.empty() ? "a layer" : weight.parts.front().tensor.name, weight.rows,
        weight.cols, context.tensor_ranks.size() > 1 ? ", or a lower parallel.tensor" : "");
  }
}

Arena& arena_for(Stream& stream, const ExpertRows& sorted) {
  return sorted.offsets ? *sorted.arena : stream.device().arena(Space::device);
}

Operand allocate_cast(Stream& stream, DType format, const Tensor& shape, Along along,
                      const ExpertRows& sorted) {
  Arena& arena = arena_for(stream, sorted);
  Operand cast;
  if (along != Along::columns) cast = arena.allocate(format, shape.rows, shape.cols);
  if (along != Along::rows) {
    const int64_t length = sorted.offsets
                               ? kernels::transposed_start(sorted.offsets.size() - 1, shape.rows)
                               : shape.rows;
    cast.column_storage = std::make_shared<Buffer>(arena.allocate(format, shape.cols, length));
    cast.columns = *cast.column_storage;
  }
  cast.scale_storage = std::make_shared<Buffer>(arena.allocate(DType::fp32, 1, 1));
  cast.scale = *cast.scale_storage;
  cast.sorted = sorted;
  return cast;
}

}  // namespace

Operand Operand::col_range(int64_t first, int64_t count) const {
  Operand part = *this;
  static_cast<Factor&>(part) = Factor::col_range(first, count);
  if (count != std::max(rows.cols, columns.rows)) {
    part.low_rank = {};
    part.margin = 0;
  }
  return part;
}

void Operand::keep_if(bool is_kept) {
  if (!is_kept) *this = {};
  if (!columns || keeps_rows) return;
  rows = {};
  row_storage.reset();
}

Operand allocate_like(const ModelContext& context, const Operand& model, int64_t cols) {
  return {arena_for(context.compute, model.sorted).allocate(context.dtype, model.rows.rows, cols),
          model.sorted};
}

int64_t operand_alignment(const ModelContext& context) {
  return context.fp8 ? kernels::fp8_unit : 8;  // Each row then starts on 16 bytes.
}

OperandSource::OperandSource(Stream& stream, std::optional<DType> format, bool keeps_rows)
    : stream_(stream), format_(format), keeps_rows_(keeps_rows) {
  if (format) guess_.emplace(stream);
}

bool OperandSource::fuses(const kernels::Values& values) const {
  const auto* rotary = std::get_if<kernels::RotaryGradient>(&values);
  return format_ && (rotary == nullptr || rotary->table.cols % kernels::fp8_unit == 0);
}

Operand OperandSource::make(const kernels::Values& values, Along along,
                            const ExpertRows& sorted) const {
  if (!format_) return std::get<Tensor>(values);
  if (keeps_rows_ && along == Along::columns) along = Along::both;
  Operand cast = allocate_cast(stream_, *format_, kernels::shape_of(values), along, sorted);
  cast.keeps_rows = keeps_rows_;
  if (along == Along::both && std::holds_alternative<kernels::Normalized>(values)) {
    kernels::Factor rows = cast;
    kernels::Factor columns = cast;
    rows.columns = columns.rows = {};
    kernels::cast_to_fp8(stream_, values, *guess_, rows);
    kernels::cast_to_fp8(stream_, values, *guess_, columns);
  } else {
    kernels::cast_to_fp8(stream_, values, *guess_, cast, sorted.offsets);
  }
  return cast;
}

Operand OperandSource::take(Operand plain, Along along) const {
  if (format_) plain = make(plain.rows, along, plain.sorted);
  return plain;
}

WeightSource::WeightSource(const ModelContext& context, const Parameter& weight,
                           std::optional<DType> format)
    : weight_(weight), source_(context.compute, format) {
  if (!format) return;
  const ParameterSpec& spec = weight.spec;
  require_fp8_shapes(context, spec);
  if (!(spec.frozen ? context.keeps_frozen_fp8_weights : context.keeps_fp8_weights)) return;
  kept_ = allocate_cast(context.compute, *format, {.rows = spec.rows, .cols = spec.cols},
                        Along::both, {});
}

Operand WeightSource::make(Along along) const {
  if (!kept_) return source_.make(weight_.value, along);
  if (kept_version_ != weight_.version) {
    kernels::cast_to_fp8(source_.stream_, weight_.value, *source_.guess_, kept_);
    kept_version_ = weight_.version;
  }
  return kept_;
}

}  // namespace weft
