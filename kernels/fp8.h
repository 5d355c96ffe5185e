// GEMMs in fp8. A cast scales its values by a power of two derived from their own largest magnitude
// (amax), so nothing saturates and there is no amax history to checkpoint.
#pragma once

#include <variant>

#include "kernels/activation.h"
#include "kernels/norm.h"
#include "kernels/rotary.h"

namespace weft::kernels {

/// Both dimensions of an fp8 matrix must be multiples of this.
constexpr int64_t fp8_unit = 16;

/// False for a GPU without fp8 tensor cores. A CPU gives the same results, at the speed of bf16.
bool can_multiply_fp8(Device& device);

/// The output of norm_forward over whole rows. It needs two casts: the row-major cast comes first
/// and writes `statistics` and `scale` (one fp32), and the transposed cast then reads them. `x` is
/// bf16 or fp32.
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

/// The gradient that a backward `rotate` of the first `rotated_cols` columns would leave in `x`.
/// `x` must consist of whole heads, and the head size must be a multiple of `fp8_unit`.
struct RotaryGradient {
  Tensor table;
  Tensor positions;
  Tensor x;
  int64_t rotated_cols = 0;
};

/// A matrix, or a recipe for computing one. The cast kernel fuses the recipe, so the result is
/// never materialised in bf16.
using Values = std::variant<Tensor, Normalized, Activated, ActivationGradient, RotaryGradient>;

/// Returns a tensor with the shape and type of `values`, and no data.
Tensor shape_of(const Values& values);

/// A GEMM operand. An fp8 GEMM can only reduce along rows, so a GEMM that reduces down the columns
/// needs a transposed copy. An operand of any other type has only `rows`.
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
  Tensor columns;  ///< The transposed copy.
  Tensor scale;    ///< One fp32. The true values are the stored elements times this.
};

/// When rows sorted by expert are transposed, each expert's columns start at a multiple of this,
/// and are padded with zeros to a multiple of `fp8_unit`.
constexpr int64_t expert_spacing = 128;

/// Returns the first column of `expert` in that transpose, given its first row. The formula needs
/// no prefix sum over the other experts' padded sizes.
constexpr int64_t transposed_start(int64_t expert, int64_t first_row) {
  return (first_row / expert_spacing + expert) * expert_spacing;
}

/// Remembers the scale of the last cast of one tensor role, such as one linear layer's input, as
/// the guess for the next cast.
class ScaleGuess {
 public:
  explicit ScaleGuess(Stream& stream, float multiplier = 1);

  /// The state for the next cast, as fp32 [1, 2]: the inverse of the guessed scale, and an amax
  /// accumulator that starts at 0.
  Tensor now() const { return turns_.row_range(turn_, 1); }
  /// Switches to the other state buffer. There are two because a cast writes the next cast's state
  /// while it is still reading its own.
  Tensor advance() {
    turn_ = 1 - turn_;
    return now();
  }

 private:
  Buffer turns_;
  int turn_ = 0;
};

/// Casts bf16 values, writing `out.scale` and whichever of `out.rows` and `out.columns` is present.
/// Gradients use DType::fp8_wide, and everything else DType::fp8. An infinite value makes the scale
/// NaN.
///
/// The first pass casts with the guessed scale and finds the amax. If the amax calls for a
/// different scale, a second pass repeats the cast.
///
/// With `offsets` (see routing.h), the rows are sorted by expert and their number need not be a
/// multiple of `fp8_unit`. The transpose then has `transposed_start(experts, rows)` columns.
void cast_to_fp8(Stream& stream, const Values& values, ScaleGuess& guess, const Factor& out,
                 const Tensor& offsets = {});

/// out = a_scale * b_scale * a b^T + bias + addend. `out` is bf16 or fp32, and the optional
/// `addend` has the same type. The optional `bias` requires a bf16 output. At most one operand may
/// be fp8_wide.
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
