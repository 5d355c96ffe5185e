// What the kernels of fused_cross_entropy.h share.
#pragma once

#include "kernels/cross_entropy.h"

namespace weft::kernels {

/// A row's exponentials are exp(logit - (shift + excess)).
struct alignas(16) ExponentialRow {
  float shift;
  int32_t label;
  float excess;  ///< 0, or by how much the largest logit exceeds `shift` if that was too low.
  float label_logit;
};

/// The first shift lies this far above the label's logit, and is too low if a logit lies this far
/// above it. Only a loss of about 80 then needs a second run, and a row's factor stays within the
/// range of bf16.
constexpr float exponent_room = 40;
/// The GEMM sums a row's exponentials in strips of this many classes.
constexpr int64_t exponential_strip = 128;

/// Makes a GEMM store the exponentials of its rounded results. Beyond the classes, it stores 0 in
/// place of any finite result.
struct Exponentials {
  Tensor states;  ///< An ExponentialRow for each row, as four fp32.
  Tensor sums;    ///< fp32 [rows, strips]
  int64_t classes = 0;
  /// The i32 offsets of the second run, as for one expert. The first run sets their end to
  /// `all_rows` if a shift is too low. The second run itself has none.
  Tensor redone;
  int64_t all_rows = 0;

  explicit operator bool() const { return static_cast<bool>(states); }
  Exponentials row_range(int64_t first, int64_t count) const {
    return {states.row_range(first, count), sums.row_range(first, count), classes, redone,
            all_rows};
  }
};

/// Sets the rows' states, and leaves nothing to redo.
void start_exponentials(Stream& stream, const Tensor& x, const Tensor& weights,
                        const Tensor& labels, const Exponentials& exponentials);

/// out = the exponentials of x weights^T. It needs weft's own GEMM.
void multiply_to_exponentials(Stream& stream, const Tensor& x, const Tensor& weights,
                              const Tensor& out, const Exponentials& exponentials);

/// Writes the losses and the rows' factors, and puts each label's term into `values`.
void finish_exponentials(Stream& stream, const Exponentials& exponentials, const Tensor& values,
                         const CrossEntropy& result, const Tensor& factors);

}  // namespace weft::kernels
