// The factors of a block's matrix products. In fp8 they are casts, and else the values themselves.
#pragma once

#include <optional>

#include "kernels/fp8.h"

namespace weft {

/// A factor that owns whatever had to be made for it.
struct Operand : kernels::Factor {
  Operand() = default;
  explicit Operand(const Tensor& plain) : Factor(plain) {}
  explicit Operand(Buffer plain) : Factor(plain), row_storage(std::move(plain)) {}

  explicit operator bool() const { return rows || columns; }

  /// After the forward pass: a weight's gradient needs only the transpose, where there is one.
  void keep_for_weight_gradient() {
    if (!columns) return;
    rows = {};
    row_storage = {};
  }

  Buffer row_storage;
  Buffer column_storage;
  Buffer scale_storage;
};

/// Which way the products that use an operand sum.
enum class Along { rows, columns, both };

/// Makes operands of one kind, such as one matrix's inputs, whose sizes are alike from call to
/// call.
class OperandSource {
 public:
  /// Without a format, values must be a Tensor, which the operand then refers to.
  OperandSource(Stream& stream, std::optional<DType> fp8_format);

  bool casts() const { return format_.has_value(); }
  Operand make(const kernels::Values& values, Along along) const;

 private:
  Stream& stream_;
  std::optional<DType> format_;
  Buffer guess_;
};

}  // namespace weft
