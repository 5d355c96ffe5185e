// The inputs of the tiled fp8 cast. A source produces `parts` packs at a time. `read` and `compute`
// are separate steps, so that a thread can keep several loads in flight. `columns` precomputes what
// a lane needs for every row, such as the output column of each part.
#pragma once

#include "kernels/portable/activation_math.h"
#include "kernels/portable/fp8_scale.h"
#include "kernels/portable/norm_runs.h"

namespace weft::portable {

using PackedBf16 = Packed<Bf16, cast_width>;

struct Columns {
  int64_t first;
  int64_t step = 0;  ///< The number of columns from one part to the next.
};

struct PlainSource {
  static constexpr int parts = 1;
  using Input = PackedBf16;

  Matrix<Bf16> x;

  WEFT_INLINE static Columns columns(int64_t col) { return {col}; }
  WEFT_INLINE Input read(int64_t row, Columns at) const { return Input::read(x.at(row, at.first)); }
  WEFT_INLINE static Summands<cast_width, 1> compute(int64_t /*row*/, Columns /*at*/,
                                                     const Input& in) {
    return {{in.unpack()}};
  }
};

template <class X>
struct NormalizedSource {
  static constexpr int parts = 1;

  struct Input {
    Packed<X, cast_width> x;
    Floats<2> statistics;
  };

  struct WeightedColumns : Columns {
    Affine<cast_width> affine;
  };

  Matrix<X> x;
  const float* statistics;
  const float* weight;
  const float* bias;

  WEFT_INLINE WeightedColumns columns(int64_t col) const { return {{col}, {weight, bias, col}}; }

  WEFT_INLINE Input read(int64_t row, Columns at) const {
    return {Packed<X, cast_width>::read(x.at(row, at.first)), load<2>(statistics + 2 * row)};
  }

  WEFT_INLINE static Summands<cast_width, 1> compute(int64_t /*row*/, const WeightedColumns& at,
                                                     const Input& in) {
    return {{at.affine(in.x.unpack(), in.statistics[0], in.statistics[1])}};
  }
};

template <int Parts>
struct ActivatedSource {
  static constexpr int parts = 1;
  using Input = Preactivation<Bf16, cast_width, Parts>;

  ActivationKind kind;
  Matrix<Bf16> x;
  int64_t cols;

  WEFT_INLINE Columns columns(int64_t col) const { return {col, cols}; }
  WEFT_INLINE Input read(int64_t row, Columns at) const {
    return Input::read(x, row, at.first, cols);
  }
  WEFT_INLINE Summands<cast_width, 1> compute(int64_t /*row*/, Columns /*at*/,
                                              const Input& in) const {
    return {{in.activated(kind)}};
  }
};

template <int Parts>
struct ActivationGradientSource {
  static constexpr int parts = Parts;

  struct Input {
    typename ActivatedSource<Parts>::Input x;
    PackedBf16 d_out;
  };

  ActivatedSource<Parts> forward;
  Matrix<Bf16> d_out;

  WEFT_INLINE Columns columns(int64_t col) const { return forward.columns(col); }
  WEFT_INLINE Input read(int64_t row, Columns at) const {
    return {forward.read(row, at), PackedBf16::read(d_out.at(row, at.first))};
  }

  WEFT_INLINE Summands<cast_width, Parts> compute(int64_t /*row*/, Columns /*at*/,
                                                  const Input& in) const {
    return in.x.differentiate(forward.kind, in.d_out.unpack()).d_x;
  }
};

/// The gradient of RoPE. A column index counts rotated pairs, and the two parts are the two halves
/// of a head.
struct RotaryGradientSource {
  static constexpr int parts = 2;

  struct Input {
    PackedBf16 first;
    PackedBf16 second;
  };

  struct PairColumns : Columns {
    int64_t angle;
  };

  Matrix<Bf16> x;
  Matrix<float> table;
  const int32_t* positions;
  Divider by_head;
  int64_t half;
  int64_t rotated_cols;

  WEFT_INLINE PairColumns columns(int64_t pair) const {
    const int64_t angle = by_head(pair).remainder;
    return {{2 * pair - angle, half}, angle};
  }

  WEFT_INLINE Input read(int64_t row, Columns at) const {
    return {PackedBf16::read(x.at(row, at.first)), PackedBf16::read(x.at(row, at.first + half))};
  }

  WEFT_INLINE Summands<cast_width, 2> compute(int64_t row, const PairColumns& at,
                                              const Input& in) const {
    const CastPack a = in.first.unpack();
    const CastPack b = in.second.unpack();
    const int32_t position = positions[row];
    const float* cosines = table.at(position < 0 ? 0 : position, at.angle);
    const bool turns = at.first < rotated_cols;
    const CastPack cos = turns ? load<cast_width>(cosines) : repeated<cast_width>(1);
    const CastPack sin = turns ? load<cast_width>(cosines + half) : CastPack{};
    return {{generate<cast_width>([&](int i) { return a[i] * cos[i] + b[i] * sin[i]; }),
             generate<cast_width>([&](int i) { return b[i] * cos[i] - a[i] * sin[i]; })}};
  }
};

}  // namespace weft::portable
