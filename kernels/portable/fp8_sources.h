// What a cast to fp8 reads. A source gives a pack for each of its `parts`, matrices that lie side
// by side, in two steps, so that a thread can keep several reads under way.
#pragma once

#include "kernels/fp8.h"
#include "kernels/portable/activation_math.h"

namespace weft::portable {

constexpr int cast_width = 8;
using CastPack = Floats<cast_width>;
using PackedBf16 = Packed<Bf16, cast_width>;

/// For sources that need nothing for each column.
struct NoColumns {};

template <class Source>
WEFT_INLINE NoColumns read_columns(const Source& /*source*/, int64_t /*col*/) {
  return {};
}

struct PlainSource {
  static constexpr int parts = 1;
  using Input = PackedBf16;

  Matrix<Bf16> x;

  WEFT_INLINE Input read(int64_t row, int64_t col) const { return Input::read(x.at(row, col)); }
  WEFT_INLINE Summands<cast_width, 1> compute(NoColumns /*columns*/, const Input& in) const {
    return {{in.unpack()}};
  }
};

struct NormalizedSource {
  static constexpr int parts = 1;

  struct Input {
    PackedBf16 x;
    Floats<2> statistics;
  };

  struct Columns {
    CastPack weight;
    CastPack bias;
  };

  Matrix<Bf16> x;
  const float* statistics;
  const float* weight;
  const float* bias;

  WEFT_INLINE Input read(int64_t row, int64_t col) const {
    return {PackedBf16::read(x.at(row, col)), load<2>(statistics + 2 * row)};
  }

  WEFT_INLINE Summands<cast_width, 1> compute(const Columns& columns, const Input& in) const {
    const CastPack pack = in.x.unpack();
    return {{generate<cast_width>([&](int i) {
      return (pack[i] - in.statistics[0]) * in.statistics[1] * columns.weight[i] + columns.bias[i];
    })}};
  }
};

WEFT_INLINE NormalizedSource::Columns read_columns(const NormalizedSource& source, int64_t col) {
  return {load<cast_width>(source.weight + col),
          source.bias != nullptr ? load<cast_width>(source.bias + col) : CastPack{}};
}

template <int Parts>
struct ActivatedSource {
  static constexpr int parts = 1;
  using Input = Preactivation<Bf16, cast_width, Parts>;

  ActivationKind kind;
  Matrix<Bf16> x;
  int64_t cols;

  WEFT_INLINE Input read(int64_t row, int64_t col) const { return Input::read(x, row, col, cols); }
  WEFT_INLINE Summands<cast_width, 1> compute(NoColumns /*columns*/, const Input& in) const {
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

  WEFT_INLINE Input read(int64_t row, int64_t col) const {
    return {forward.read(row, col), PackedBf16::read(d_out.at(row, col))};
  }

  WEFT_INLINE Summands<cast_width, Parts> compute(NoColumns /*columns*/, const Input& in) const {
    return in.x.differentiate(forward.kind, in.d_out.unpack()).d_x;
  }
};

}  // namespace weft::portable
