// Matrix products in fp8. A cast is a function of its values alone: it scales them by a power of
// two that follows from the largest, so nothing saturates and there is no history to save.
#pragma once

#include <variant>

#include "kernels/activation.h"
#include "kernels/norm.h"
#include "kernels/rotary.h"

namespace weft::kernels {

/// Both sides of an fp8 matrix are multiples of this.
constexpr int64_t fp8_unit = 16;

/// False for a GPU without fp8 tensor cores. A CPU gives the same results, at the speed of bf16.
bool can_multiply_fp8(Device& device);

/// The output of norm_forward on whole rows. It is cast to rows first, which writes `statistics`
/// and the one fp32 of `scale`, and then to its transpose, which reads them.
struct Normalized {
  Norm norm;
  Tensor x;
  Tensor statistics;
  Tensor scale;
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

/// The gradient that a backward `rotate` of its first `rotated_cols` would leave in `x`. All of `x`
/// is heads, whose size is a multiple of `fp8_unit`.
struct RotaryGradient {
  Tensor table;
  TokenRows rows;
  Tensor x;
  int64_t rotated_cols = 0;
};

/// A matrix, or how to compute one. A cast computes it on the way, so that it never exists in bf16.
using Values = std::variant<Tensor, Normalized, Activated, ActivationGradient, RotaryGradient>;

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

/// In the transpose of rows that are sorted by expert, each expert starts on a multiple of this,
/// and ends with zeros up to a multiple of `fp8_unit`.
constexpr int64_t expert_spacing = 128;

/// The first column of `expert` there, given its first row. It needs no sum over other experts.
constexpr int64_t transposed_start(int64_t expert, int64_t first_row) {
  return (first_row / expert_spacing + expert) * expert_spacing;
}

/// The scale of the last cast of one kind of values, such as one matrix's inputs.
class ScaleGuess {
 public:
  explicit ScaleGuess(Stream& stream, float multiplier = 1);

  /// fp32 [1, 2]: the inverse of the guess, and 0 for the next cast to raise to its largest value.
  Tensor now() const { return turns_.row_range(turn_, 1); }
  /// A cast writes the next one's in another place, since it is still reading its own.
  Tensor advance() {
    turn_ = 1 - turn_;
    return now();
  }

 private:
  Buffer turns_;
  int turn_ = 0;
};

/// Writes `out.scale`, and whichever of `out.rows` and `out.columns` is there. Values are bf16.
/// Gradients take DType::fp8_wide, and the rest DType::fp8. An infinity makes the scale NaN.
///
/// One pass casts by the guess and finds the largest value. If that calls for another scale, the
/// cast is done again.
///
/// With `offsets`, as in routing.h, any number of rows are sorted by expert, and the transpose has
/// `transposed_start(experts, rows)` columns.
void cast_to_fp8(Stream& stream, const Values& values, ScaleGuess& guess, const Factor& out,
                 const Tensor& offsets = {});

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
