#include "kernels/adapter.h"

#include "kernels/portable/launch.h"
#include "kernels/portable/philox.h"

namespace weft::kernels {
namespace {

using namespace portable;

template <class T>
struct Scale {
  Matrix<T> values;
  float factor;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    Floats<W> pack = load<W>(values.at(row, col));
    const float by = factor;
    each_element<W>([&](int i) { pack[i] *= by; });
    store(values.at(row, col), pack);
  }
};

template <class T>
struct DropInputs {
  template <int W>
  using Input = Packed<T, W>;

  Matrix<T> x;
  int64_t first_col;
  DropoutMask mask;
  TokenPlaces places;
  Matrix<T> out;

  template <int W>
  WEFT_INLINE Input<W> read(Width<W>, int64_t row, int64_t col) const {
    return Input<W>::read(x.at(row, col));
  }

  template <int W>
  WEFT_INLINE void write(Width<W>, int64_t row, int64_t col, const Input<W>& in) const {
    const Floats<W> factors = mask.factors<W>(places(row), first_col + col);
    Floats<W> values = in.unpack();
    each_element<W>([&](int i) { values[i] *= factors[i]; });
    store(out.at(row, col), values);
  }
};

/// Returns the value of a finite E4M3 number. A cast that met no finite amax has a scale of NaN.
WEFT_INLINE float value_of_e4m3(uint32_t byte) {
  const uint32_t code = byte & 0x7f;
  const float size =
      code < 8 ? static_cast<float>(code) * 0x1p-9F : from_bits((code << 20) + (120U << 23));
  return from_bits(bits_of(size) | (byte & 0x80) << 24);
}

struct DropCastInputs {
  Matrix<unsigned char> x;
  const float* scale;
  int64_t first_col;
  DropoutMask mask;
  TokenPlaces places;
  Matrix<Bf16> out;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    unsigned char bytes[W];
    memcpy(bytes, __builtin_assume_aligned(x.at(row, col), W), W);
    Floats<W> values = mask.factors<W>(places(row), first_col + col);
    const float by = *scale;
    each_element<W>([&](int i) { values[i] *= value_of_e4m3(bytes[i]) * by; });
    store(out.at(row, col), values);
  }
};

}  // namespace

void scale(Stream& stream, float factor, const Tensor& in_place) {
  if (in_place.size() == 0 || factor == 1) return;
  const Launch launch(stream, "scale", {2 * in_place.bytes(), in_place.size()});
  if (launch.dry()) return;
  const Tensor area = in_place.contiguous() ? in_place.flat() : in_place;
  with_float_type(area.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, "scale", {area.rows, area.cols}, aligned<wide<T>>({area}),
                           Scale<T>{area, factor});
  });
}

void drop_inputs(Stream& stream, const InputDropout& tensors) {
  const Tensor& x = tensors.x;
  const Tensor& out = tensors.out;
  const int64_t first_col = tensors.first_col;
  if (out.size() == 0) return;
  expect(same_shape(x, out) && (tensors.x_scale ? x.dtype == DType::fp8 && out.dtype == DType::bf16
                                                : x.dtype == out.dtype),
         "dropout within one type, or from fp8 to bf16");
  expect(absent_or_vector(tensors.rows.samples, DType::i32, out.rows) &&
             tensors.rows.positions.bytes() == tensors.rows.samples.bytes(),
         "an i32 sample and position for each row");
  const Launch launch(stream, "drop_inputs", {bytes_of({x, out}), out.size()});
  if (launch.dry()) return;
  if (tensors.x_scale) {
    constexpr int width = wide<Bf16>;
    for_each_pack<width>(stream, "drop_inputs", {out.rows, out.cols},
                         aligned<width>({x, out}) && first_col % width == 0,
                         DropCastInputs{x, tensors.x_scale.as<float>(), first_col, tensors.dropout,
                                        tensors.rows, out});
    return;
  }
  with_float_type(out.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, "drop_inputs", {out.rows, out.cols},
                           aligned<wide<T>>({x, out}) && first_col % wide<T> == 0,
                           DropInputs<T>{x, first_col, tensors.dropout, tensors.rows, out});
  });
}

}  // namespace weft::kernels
