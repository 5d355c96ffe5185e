#include "kernels/adapter.h"

#include "kernels/portable/launch.h"
#include "kernels/portable/philox.h"

namespace weft::kernels {
namespace {

using namespace portable;

/// Maps a row of an InputDropout to its sample and position.
struct InputPlaces {
  TokenPlaces tokens;
  const int32_t* slots;

  InputPlaces(const InputDropout& tensors)
      : tokens(tensors.rows), slots(tensors.slot_places.as<int32_t>()) {}

  WEFT_INLINE DropoutMask::Row operator()(int64_t row) const {
    if (slots == nullptr) return tokens(row);
    return {slots[2 * row], slots[2 * row + 1]};
  }
};

struct PlaceSlots {
  Matrix<int32_t> slots;
  TokenPlaces places;
  int32_t* out;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t choice) const {
    const int64_t slot = *slots.at(row, choice);
    if (slot < 0) return;
    const DropoutMask::Row place = places(row);
    out[2 * slot] = static_cast<int32_t>(place.sample);
    out[2 * slot + 1] = static_cast<int32_t>(place.position);
  }
};

template <class T>
struct DropInputs {
  template <int W>
  using Input = Packed<T, W>;

  Matrix<T> x;
  int64_t first_col;
  DropoutMask mask;
  InputPlaces places;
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
  InputPlaces places;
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
  expect(absent_or_vector(tensors.slot_places, DType::i32, 2 * out.rows), "a place for each slot");
  const Launch launch(stream, "drop_inputs", {bytes_of({x, out}), out.size()});
  if (launch.dry()) return;
  if (tensors.x_scale) {
    constexpr int width = wide<Bf16>;
    for_each_pack<width>(
        stream, "drop_inputs", {out.rows, out.cols},
        aligned<width>({x, out}) && first_col % width == 0,
        DropCastInputs{x, tensors.x_scale.as<float>(), first_col, tensors.dropout, tensors, out});
    return;
  }
  with_float_type(out.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, "drop_inputs", {out.rows, out.cols},
                           aligned<wide<T>>({x, out}) && first_col % wide<T> == 0,
                           DropInputs<T>{x, first_col, tensors.dropout, tensors, out});
  });
}

void place_slots(Stream& stream, const Tensor& slots, const TokenRows& rows,
                 const Tensor& slot_places) {
  if (slots.size() == 0) return;
  expect(absent_or_vector(slot_places, DType::i32, 2 * slots.size()), "a place for each slot");
  const Launch launch(stream, "place_slots", {bytes_of({slots, slot_places}), 0});
  if (launch.dry()) return;
  launch_packs<1>(stream, "place_slots", {slots.rows, slots.cols},
                  PlaceSlots{slots, rows, slot_places.as<int32_t>()});
}

}  // namespace weft::kernels
