#include "kernels/rotary.h"

#include "kernels/portable/launch.h"

namespace weft::kernels {
namespace {

using namespace portable;

/// The RoPE kernel. Its column index counts rotated pairs rather than elements.
template <class T>
struct Rotate {
  Matrix<T> heads;
  Matrix<float> table;
  const int32_t* positions;
  Divider by_head;
  int64_t half;
  float sign;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t pair) const {
    const int32_t position = positions[row];
    const int64_t angle = by_head(pair).remainder;
    T* first = heads.at(row, 2 * pair - angle);
    const Floats<W> a = load<W>(first);
    const Floats<W> b = load<W>(first + half);
    const float* cosines = table.at(position < 0 ? 0 : position, angle);
    const Floats<W> cos = load<W>(cosines);
    const Floats<W> sin = load<W>(cosines + half);
    store(first, generate<W>([&](int i) { return a[i] * cos[i] - b[i] * (sign * sin[i]); }));
    store(first + half, generate<W>([&](int i) { return b[i] * cos[i] + a[i] * (sign * sin[i]); }));
  }
};

}  // namespace

void rotate(Stream& stream, Rotation direction, const Tensor& table, const Tensor& positions,
            const Tensor& heads) {
  if (heads.size() == 0) return;
  const int64_t half = table.cols / 2;
  expect(table.dtype == DType::fp32 && half > 0 && table.cols == 2 * half &&
             heads.cols % table.cols == 0,
         "whole heads of an even size, and an fp32 table");
  expect(positions && absent_or_vector(positions, DType::i32, heads.rows),
         "an i32 position for each row");
  const Tensor angles = table.row_range(0, std::min(table.rows, heads.rows));
  const Launch launch(stream, "rotate", {bytes_of({heads, heads, angles}), 3 * heads.size()});
  if (launch.dry()) return;
  const float sign = direction == Rotation::forward ? 1 : -1;
  with_float_type(heads.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(
        stream, "rotate", {heads.rows, heads.cols / 2},
        half % wide<T> == 0 && aligned<wide<T>>({heads, table}),
        Rotate<T>{heads, table, positions.as<int32_t>(), Divider(half), half, sign});
  });
}

}  // namespace weft::kernels
