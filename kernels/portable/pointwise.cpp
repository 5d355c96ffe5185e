#include "kernels/pointwise.h"

#include "kernels/portable/launch.h"
#include "kernels/portable/tanh.h"

namespace weft::kernels {
namespace {

using namespace portable;

// Each function takes an element of `x` and, if it is a backward pass, one of the gradient.

struct Scale {
  static constexpr bool is_backward = false;
  float factor;
  float offset;

  WEFT_INLINE float operator()(float x, float /*gradient*/) const { return factor * x + offset; }
};

template <bool Backward>
struct SoftCap {
  static constexpr bool is_backward = Backward;
  float cap;
  float inverse;

  WEFT_INLINE float operator()(float x, float gradient) const {
    const float t = hyperbolic_tangent(x * inverse);
    return Backward ? gradient * (1 - t * t) : cap * t;
  }
};

template <bool Backward>
struct Clip {
  static constexpr bool is_backward = Backward;
  float limit;

  WEFT_INLINE float operator()(float x, float gradient) const {
    if (Backward) return fabsf(x) > limit ? 0 : gradient;
    return x > limit ? limit : x < -limit ? -limit : x;
  }
};

struct LogUniform {
  static constexpr bool is_backward = false;
  float least;
  float most;

  WEFT_INLINE float operator()(float x, float /*gradient*/) const {
    return logf(least + (most - least) * erfcf(-0.70710678F * x) / 2);
  }
};

template <class T, class Function>
struct Map {
  template <int W>
  struct Input {
    Packed<T, W> x;
    Packed<T, W> gradient;
  };

  Function function;
  Matrix<T> x;
  Matrix<T> out;

  template <int W>
  WEFT_INLINE Input<W> read(Width<W>, int64_t row, int64_t col) const {
    Input<W> in{Packed<T, W>::read(x.at(row, col))};
    if constexpr (Function::is_backward) in.gradient = Packed<T, W>::read(out.at(row, col));
    return in;
  }

  template <int W>
  WEFT_INLINE void write(Width<W>, int64_t row, int64_t col, const Input<W>& in) const {
    const Floats<W> values = in.x.unpack();
    const Floats<W> gradient = Function::is_backward ? in.gradient.unpack() : values;
    store(out.at(row, col), generate<W>([&](int i) { return function(values[i], gradient[i]); }));
  }
};

template <class Function>
void map_elements(Stream& stream, const char* label, const Function& function, const Tensor& x,
                  const Tensor& out) {
  expect(same_shape(x, out) && x.dtype == out.dtype, "a result like its argument");
  if (x.size() == 0) return;
  const Launch launch(stream, label, {(Function::is_backward ? 3 : 2) * x.bytes(), 2 * x.size()});
  if (launch.dry()) return;
  with_float_type(x.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, label, {x.rows, x.cols}, aligned<wide<T>>({x, out}),
                           Map<T, Function>{function, x, out});
  });
}

}  // namespace

void scale(Stream& stream, const Tensor& x, float factor, const Tensor& out, float offset) {
  map_elements(stream, "scale", Scale{factor, offset}, x, out);
}

void soft_cap(Stream& stream, const Tensor& x, float cap, const Tensor& out) {
  map_elements(stream, "soft_cap", SoftCap<false>{cap, 1 / cap}, x, out);
}

void soft_cap_backward(Stream& stream, const Tensor& x, float cap, const Tensor& gradient) {
  map_elements(stream, "soft_cap_backward", SoftCap<true>{cap, 1 / cap}, x, gradient);
}

void clip(Stream& stream, const Tensor& x, float limit, const Tensor& out) {
  map_elements(stream, "clip", Clip<false>{limit}, x, out);
}

void clip_backward(Stream& stream, const Tensor& x, float limit, const Tensor& gradient) {
  map_elements(stream, "clip_backward", Clip<true>{limit}, x, gradient);
}

void normal_to_log_uniform(Stream& stream, float least, float most, const Tensor& in_place) {
  map_elements(stream, "normal_to_log_uniform", LogUniform{least, most}, in_place, in_place);
}

}  // namespace weft::kernels
