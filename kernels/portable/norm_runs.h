// Code shared by the forward and backward norm kernels.
#pragma once

#include "kernels/norm.h"
#include "kernels/portable/launch.h"

namespace weft::portable {

using kernels::Norm;

constexpr int most_lanes = 512;

/// The kernel-side view of a Norm. A run is the elements that are normalised together: a row, or
/// one head of a row.
struct Runs {
  bool centred;
  float epsilon;
  const float* weight;
  const float* bias;
  int size;
  float inverse_size;
  Divider by_row;

  Runs(const Norm& norm, const Tensor& x)
      : centred(norm.kind == NormKind::layer),
        epsilon(norm.epsilon),
        weight(norm.weight.as<float>()),
        bias(norm.bias.as<float>()),
        size(narrow(norm.weight.cols)),
        inverse_size(1.0F / static_cast<float>(size)),
        by_row(x.cols / size) {}

  /// Returns 0 for a team without a run, so that its loops do nothing.
  WEFT_INLINE int cols(int64_t run) const { return run < 0 ? 0 : size; }

  template <class T>
  WEFT_INLINE T* start(const Matrix<T>& matrix, int64_t run) const {
    const Divider::Result at = by_row(run < 0 ? 0 : run);
    return matrix.at(at.quotient, at.remainder * size);
  }
};

/// Applies a norm's weight and bias to one pack of columns. Every kernel uses this, so that all of
/// them round identically.
template <int W>
struct Affine {
  Floats<W> weight;
  Floats<W> bias;

  WEFT_INLINE Affine(const float* weights, const float* biases, int64_t col)
      : weight(load<W>(weights + col)),
        bias(biases != nullptr ? load<W>(biases + col) : Floats<W>{}) {}

  WEFT_INLINE Floats<W> operator()(const Floats<W>& x, float mean, float scale) const {
    return generate<W>([&](int i) { return (x[i] - mean) * scale * weight[i] + bias[i]; });
  }
};

/// Calls `body` with the element types of the norm's output and input, and the pack width, register
/// slots per lane and lanes per team that suit runs of `size` elements.
template <int Slots, class Body>
void with_layout(DType output, DType input, int64_t size, std::initializer_list<Tensor> tensors,
                 const Body& body) {
  with_float_types(output, input, [&]<class T, class X>(T type, X x_type) {
    constexpr int width = wide<X>;
    if (size % width != 0 || !aligned<width>(tensors)) {
      return body(type, x_type, Width<1>{}, Width<0>{}, lanes_for(size, 8, most_lanes));
    }
    // At least four lanes are used, so that a team reads at least 64 contiguous bytes.
    const int lanes = lanes_for(std::max<int64_t>(size / width, 4 * Slots), Slots, most_lanes);
    if (size / width > Slots * most_lanes)
      return body(type, x_type, Width<width>{}, Width<0>{}, lanes);
    body(type, x_type, Width<width>{}, Width<slots_on_gpu(Slots)>{}, lanes);
  });
}

inline int64_t checked_runs(const Norm& norm, const Tensor& x, const Tensor& statistics) {
  const int64_t size = norm.weight.cols;
  expect(size > 0 && x.cols % size == 0 && absent_or_vector(norm.weight, DType::fp32, size) &&
             absent_or_vector(norm.bias, DType::fp32, size),
         "fp32 norm parameters whose size divides the rows");
  const int64_t runs = x.size() / size;
  expect(statistics && absent_or_vector(statistics, DType::fp32, 2 * runs),
         "two fp32 statistics for each run");
  return runs;
}

}  // namespace weft::portable
