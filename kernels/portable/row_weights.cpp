#include "kernels/row_weights.h"

#include "kernels/portable/launch.h"

namespace weft::kernels {
namespace {

using namespace portable;

template <class T>
struct WeighRows {
  const float* weights;
  Matrix<T> values;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    const Floats<W> pack = load<W>(values.at(row, col));
    const float weight = weights[row];
    store(values.at(row, col), generate<W>([&](int i) { return pack[i] * weight; }));
  }
};

}  // namespace

void weigh_rows(Stream& stream, const Tensor& weights, const Tensor& in_place) {
  if (in_place.size() == 0) return;
  expect(weights && absent_or_vector(weights, DType::fp32, in_place.rows),
         "an fp32 weight for each row");
  const Launch launch(stream, "weigh_rows", {2 * in_place.bytes(), in_place.size()});
  if (launch.dry()) return;
  with_float_type(in_place.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, "weigh_rows", {in_place.rows, in_place.cols},
                           aligned<wide<T>>({in_place}),
                           WeighRows<T>{weights.as<float>(), in_place});
  });
}

}  // namespace weft::kernels
