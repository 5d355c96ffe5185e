// The experts' biases and their gradients.
#include "kernels/portable/launch.h"
#include "kernels/portable/routing_shapes.h"
#include "kernels/routing.h"

namespace weft::kernels {
namespace {

using namespace portable;

template <class T>
struct AddExpertBias {
  const int32_t* offsets;
  int experts;
  Parameters<T> bias;
  Matrix<T> sorted;

  WEFT_INLINE int expert_of(int64_t slot) const {
    int low = 0;
    for (int high = experts; high - low > 1;) {
      const int middle = (low + high) / 2;
      (offsets[middle] <= slot ? low : high) = middle;
    }
    return low;
  }

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t slot, int64_t col) const {
    if (slot >= offsets[experts]) return;
    Floats<W> sum = load<W>(sorted.at(slot, col));
    sum += bias.template get<W>(expert_of(slot), col);
    store(sorted.at(slot, col), sum);
  }
};

/// Splits each expert's slots into `shares` interleaved subsets. Row `expert * shares + share` of
/// the launch computes the column sums of one subset.
template <class T>
struct SumExpertShares {
  const int32_t* offsets;
  int64_t shares;
  Divider by_expert;
  Matrix<T> sorted;
  Matrix<float> partials;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    const Divider::Result at = by_expert(row);
    const int64_t end = offsets[at.quotient + 1];
    Floats<W> sum{};
    for (int64_t slot = offsets[at.quotient] + at.remainder; slot < end; slot += shares) {
      sum += load<W>(sorted.at(slot, col));
    }
    store(partials.at(row, col), sum);
  }
};

struct AddShares {
  Matrix<float> partials;
  int64_t shares;
  Matrix<float> sums;

  WEFT_INLINE void operator()(Width<1>, int64_t expert, int64_t col) const {
    float sum = 0;
    for (int64_t share = 0; share < shares; ++share)
      sum += *partials.at(expert * shares + share, col);
    *sums.at(expert, col) += sum;
  }
};

}  // namespace

void add_expert_bias(Stream& stream, const Tensor& offsets, const Tensor& bias,
                     const Tensor& sorted) {
  const int experts = narrow(experts_of(offsets));
  expect(bias.rows == experts && bias.cols == sorted.cols &&
             (bias.dtype == sorted.dtype || bias.dtype == DType::fp32),
         "a row of bias for each expert");
  if (sorted.size() == 0) return;
  const Launch launch(stream, "add_expert_bias", {bytes_of({bias, sorted, sorted}), sorted.size()});
  if (launch.dry()) return;
  with_float_type(sorted.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, "add_expert_bias", {sorted.rows, sorted.cols},
                           aligned<wide<T>>({bias, sorted}),
                           AddExpertBias<T>{offsets.as<int32_t>(), experts, bias, sorted});
  });
}

void add_expert_column_sums(Stream& stream, const Tensor& offsets, const Tensor& sorted,
                            const Tensor& sums) {
  const int64_t experts = experts_of(offsets);
  expect(sums.dtype == DType::fp32 && sums.rows == experts && sums.cols == sorted.cols,
         "an fp32 sum for each expert and column");
  if (sorted.size() == 0) return;
  const int64_t shares = std::clamp<int64_t>(sorted.rows / experts / 32, 1, 128);
  const Buffer partials = stream.allocate(DType::fp32, experts * shares, sorted.cols);
  const Launch launch(stream, "add_expert_column_sums",
                      {bytes_of({sorted, sums, sums}), sorted.size()});
  if (launch.dry()) return;
  with_float_type(sorted.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(
        stream, "add_expert_column_sums", {experts * shares, sorted.cols},
        sorted.cols % wide<T> == 0 && aligned<wide<T>>({sorted}),
        SumExpertShares<T>{offsets.as<int32_t>(), shares, Divider(shares), sorted, partials});
  });
  launch_packs<1>(stream, "add_shares", {experts, sorted.cols}, AddShares{partials, shares, sums});
}

}  // namespace weft::kernels
