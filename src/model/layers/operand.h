// The factors of a block's matrix products. In fp8 they are casts, and else the values themselves.
#pragma once

#include <optional>

#include "kernels/fp8.h"
#include "memory/parameter.h"
#include "model/context.h"

namespace weft {

/// A factor that owns whatever had to be made for it.
struct Operand : kernels::Factor {
  Operand() = default;
  explicit Operand(const Factor& borrowed) : Factor(borrowed) {}
  explicit Operand(Buffer&& plain) : Factor(plain), row_storage(std::move(plain)) {}

  explicit operator bool() const { return rows || columns; }

  /// After the forward pass: a weight's gradient needs only the transpose of a cast. Without one,
  /// nothing of the cast is kept.
  void keep_for_weight_gradient() {
    if (!scale) return;
    rows = row_storage = {};
    if (!columns) scale = scale_storage = {};
  }

  Buffer row_storage;
  Buffer column_storage;
  Buffer scale_storage;
};

/// Which way the products that use an operand sum.
enum class Along { rows, columns, both };

/// Makes operands of one kind, such as one matrix's inputs, whose sizes are alike from call to
/// call. Without fp8, values must be a Tensor, which the operand then refers to.
class OperandSource {
 public:
  enum class Kind { values, gradients };

  OperandSource(const ModelContext& context, Kind kind);

  Operand make(const kernels::Values& values, Along along) const;
  /// For rows that are sorted by expert, whose number may depend on the routing.
  Operand make(const kernels::Values& values, Along along, const Tensor& offsets,
               Arena& arena) const;

 private:
  Stream& stream_;
  DType format_;
  mutable std::optional<kernels::ScaleGuess> guess_;  ///< Changes no result.
};

/// Makes the operands of one weight matrix.
class WeightSource {
 public:
  /// One that is never cast.
  explicit WeightSource(const Parameter& weight) : weight_(weight) {}
  WeightSource(const ModelContext& context, const Parameter& weight);

  Operand make(Along along) const;

 private:
  const Parameter& weight_;
  Stream* stream_ = nullptr;
  mutable std::optional<kernels::ScaleGuess> guess_;
  Operand kept_;  ///< With ModelContext::keeps_fp8_weights.
  mutable std::optional<int64_t> kept_version_;
};

}  // namespace weft
