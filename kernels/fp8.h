// Matrix products in fp8. A cast is a function of its values alone: it scales them by a power of
// two that follows from the largest, so nothing saturates and there is no history to save.
#pragma once

#include <variant>

#include "kernels/activation.h"
#include "kernels/norm.h"

namespace weft::kernels {

/// Both sides of an fp8 matrix are multiples of this.
constexpr int64_t fp8_unit = 16;

/// False for a GPU without fp8 tensor cores. A CPU gives the same results, at the speed of bf16.
bool can_multiply_fp8(Device& device);

/// The output of norm_forward, from its input and its statistics. A run is a whole row.
struct Normalized {
  Norm norm;
  Tensor x;
  Tensor statistics;
};

/// The output of activation_forward.
struct Activated {
  Activation activation;
  Tensor x;
};

/// The gradient that activation_backward would leave in `x`.
struct ActivationGradient {
  Activation activation;
  Tensor x;
  Tensor d_out;
};

/// A matrix, or how to compute one. A cast computes it on the way, so that it never exists in bf16.
using Values = std::variant<Tensor, Normalized, Activated, ActivationGradient>;

/// The shape and type of `values`, without data.
Tensor shape_of(const Values& values);

/// A factor of matrix products. In fp8 a product can only sum along rows, so one that sums down
/// the columns needs the transpose. A factor of any other type has `rows` alone.
struct Factor {
  Factor() = default;
  Factor(const Tensor& plain) : rows(plain) {}
  Factor(const Buffer& plain) : rows(plain) {}

  Factor col_range(int64_t first, int64_t count) const {
    Factor part = *this;
    if (rows) part.rows = rows.col_range(first, count);
    if (columns) part.columns = columns.row_range(first, count);
    return part;
  }

  Tensor rows;
  Tensor columns;  ///< The transpose.
  Tensor scale;    ///< One fp32, which multiplies the elements.
};

/// Writes `out.scale`, and whichever of `out.rows` and `out.columns` is there. Values are bf16.
/// Gradients take DType::fp8_wide, and the rest DType::fp8. An infinity makes the scale NaN.
///
/// One pass casts by `guess`, an fp32, and finds the largest value. If that calls for another
/// scale, the cast is done again, and `guess` keeps the scale for the next values of this kind.
void cast_to_fp8(Stream& stream, const Values& values, const Tensor& guess, const Factor& out);

/// out = a_scale b_scale a b' + bias + addend. `out` is bf16 or fp32, and has the type of the
/// optional `addend`; the optional `bias` needs bf16. At most one factor is fp8_wide.
struct Fp8Gemm {
  Tensor a;
  Tensor a_scale;
  Tensor b;
  Tensor b_scale;
  Tensor bias;
  Tensor addend;
  Tensor out;
};
void gemm_fp8(Stream& stream, const Fp8Gemm& product);

}  // namespace weft::kernels
