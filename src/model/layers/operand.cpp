#include "model/layers/operand.h"

namespace weft {
namespace {

Operand allocate_cast(Stream& stream, Arena& arena, DType format, const Tensor& shape, Along along,
                      const Tensor& offsets = {}) {
  Operand cast;
  if (along != Along::columns) {
    cast.rows = cast.row_storage = arena.allocate(format, shape.rows, shape.cols);
  }
  if (along != Along::rows) {
    const int64_t length =
        offsets ? kernels::transposed_start(offsets.size() - 1, shape.rows) : shape.rows;
    cast.columns = cast.column_storage = arena.allocate(format, shape.cols, length);
  }
  cast.scale = cast.scale_storage = stream.allocate(DType::fp32, 1, 1);
  return cast;
}

Operand allocate_weight_cast(Stream& stream, const ParameterSpec& spec, Along along) {
  return allocate_cast(stream, stream.device().arena(Space::device), DType::fp8,
                       {.rows = spec.rows, .cols = spec.cols}, along);
}

}  // namespace

OperandSource::OperandSource(const ModelContext& context, Kind kind)
    : stream_(context.compute), format_(kind == Kind::values ? DType::fp8 : DType::fp8_wide) {
  if (context.fp8) guess_.emplace(stream_);
}

Operand OperandSource::make(const kernels::Values& values, Along along) const {
  return make(values, along, {}, stream_.device().arena(Space::device));
}

Operand OperandSource::make(const kernels::Values& values, Along along, const Tensor& offsets,
                            Arena& arena) const {
  if (!guess_) return Operand(std::get<Tensor>(values));
  Operand cast = allocate_cast(stream_, arena, format_, kernels::shape_of(values), along, offsets);
  kernels::cast_to_fp8(stream_, values, *guess_, cast, offsets);
  return cast;
}

WeightSource::WeightSource(const ModelContext& context, const Parameter& weight)
    : weight_(weight), stream_(&context.compute) {
  if (context.fp8) guess_.emplace(*stream_);
  if (context.keeps_fp8_weights) kept_ = allocate_weight_cast(*stream_, weight.spec, Along::both);
}

Operand WeightSource::make(Along along) const {
  if (!guess_) return Operand(weight_.value);
  if (!kept_) {
    Operand cast = allocate_weight_cast(*stream_, weight_.spec, along);
    kernels::cast_to_fp8(*stream_, weight_.value, *guess_, cast);
    return cast;
  }
  if (kept_version_ != weight_.version) {
    kernels::cast_to_fp8(*stream_, weight_.value, *guess_, kept_);
    kept_version_ = weight_.version;
  }
  return Operand(static_cast<const kernels::Factor&>(kept_));
}

}  // namespace weft
