#include "kernels/convert.h"

#include "kernels/portable/host_loop.h"
#include "kernels/portable/pack.h"

namespace weft::host {
namespace {

using namespace portable;

template <class From, class To>
void convert_as(const Tensor& from, const Tensor& to) {
  const auto loop = [from = Matrix<From>(from), to = Matrix<To>(to), cols = to.cols](int64_t first,
                                                                                     int64_t last) {
    constexpr int width = wide<float>;
    for (int64_t row = first; row < last; ++row) {
      int64_t col = 0;
      for (; col + width <= cols; col += width) {
        store(to.at(row, col), load<width>(from.at(row, col)));
      }
      for (; col < cols; ++col) store(to.at(row, col), load<1>(from.at(row, col)));
    }
  };
  vectorised(loop)(0, to.rows);
}

}  // namespace

void convert(const Tensor& from, const Tensor& to) {
  if (to.dtype == DType::fp32) {
    with_float_type(from.dtype, [&]<class T>(T) { convert_as<T, float>(from, to); });
  } else {
    expect(from.dtype == DType::fp32, "a conversion from or to fp32");
    with_float_type(to.dtype, [&]<class T>(T) { convert_as<float, T>(from, to); });
  }
}

}  // namespace weft::host
