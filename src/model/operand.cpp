#include "model/operand.h"

#include "kernels/elementwise.h"

namespace weft {

OperandSource::OperandSource(Stream& stream, std::optional<DType> fp8_format)
    : stream_(stream), format_(fp8_format) {
  if (!casts()) return;
  guess_ = stream.allocate(DType::fp32, 1, 1);
  kernels::fill(stream, 1, guess_);
}

Operand OperandSource::make(const kernels::Values& values, Along along) const {
  if (!format_) return Operand(std::get<Tensor>(values));
  const Tensor shape = kernels::shape_of(values);
  Operand cast;
  if (along != Along::columns) {
    cast.rows = cast.row_storage = stream_.allocate(*format_, shape.rows, shape.cols);
  }
  if (along != Along::rows) {
    cast.columns = cast.column_storage = stream_.allocate(*format_, shape.cols, shape.rows);
  }
  cast.scale = cast.scale_storage = stream_.allocate(DType::fp32, 1, 1);
  kernels::cast_to_fp8(stream_, values, guess_, cast);
  return cast;
}

}  // namespace weft
