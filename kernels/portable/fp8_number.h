// The fp8 formats. Conversions round to nearest even, saturate on overflow, and preserve NaNs.
#pragma once

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

#include <algorithm>

#include "kernels/portable/number.h"

namespace weft::portable {

template <int FractionBits, int Bias, int TopExponent, uint32_t LargestCode>
struct Fp8Format {
  /// The largest finite value is 1.75 * 2^top_exponent.
  static constexpr int top_exponent = TopExponent;

#ifdef __CUDACC__
  /// Converts four values, and puts the first in the lowest byte.
  WEFT_INLINE static uint32_t encode(float a, float b, float c, float d) {
    constexpr auto format = FractionBits == 3 ? __NV_E4M3 : __NV_E5M2;
    return __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, format) |
           uint32_t{__nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, format)} << 16;
  }
#else
  static uint32_t encode(float a, float b, float c, float d) {
    return encode(a) | encode(b) << 8 | encode(c) << 16 | encode(d) << 24;
  }

  static uint32_t encode(float x) {
    const uint32_t magnitude = bits_of(x) & 0x7fffffff;
    // One ULP of `rounder` equals the smallest subnormal, so adding it rounds to a subnormal.
    const uint32_t rounder = bits_of(smallest_step()) + (23 << 23);
    const uint32_t subnormal = bits_of(from_bits(magnitude) + from_bits(rounder)) - rounder;
    const uint32_t normal =
        (magnitude - rebias + (1 << (shift - 1)) - 1 + (magnitude >> shift & 1)) >> shift;
    const uint32_t code =
        magnitude < rebias + (1 << 23) ? subnormal : std::min(normal, LargestCode);
    return (magnitude > 0x7f800000 ? 0x7f : code) | (bits_of(x) >> 24 & 0x80);
  }

  static float decode(uint32_t byte) {
    const uint32_t code = byte & 0x7f;
    const uint32_t finite = code < 1 << FractionBits
                                ? bits_of(static_cast<float>(code) * smallest_step())
                                : (code << shift) + rebias;
    return from_bits((code > LargestCode ? 0x7fc00000 : finite) | (byte & 0x80) << 24);
  }

 private:
  static constexpr int shift = 23 - FractionBits;
  static constexpr uint32_t rebias = (127 - Bias) << 23;

  static float smallest_step() { return from_bits((128 - Bias - FractionBits) << 23); }
#endif
};

using E4M3 = Fp8Format<3, 7, 8, 0x7e>;
using E5M2 = Fp8Format<2, 15, 15, 0x7b>;

/// Each hexadecimal digit of `choice` selects one of the eight bytes of `low` and `high`, as in
/// CUDA's __byte_perm.
WEFT_INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
#ifdef __CUDACC__
  return __byte_perm(low, high, choice);
#else
  const uint64_t both = uint64_t{high} << 32 | low;
  const auto byte = [&](int i) {
    return static_cast<uint32_t>(both >> 8 * (choice >> 4 * i & 7) & 0xff) << 8 * i;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
#endif
}

/// A 4 x 4 matrix of bytes, with one row in each word.
struct ByteSquare {
  uint32_t rows[4];

  WEFT_INLINE ByteSquare transposed() const {
    const uint32_t top_left = pick_bytes(rows[0], rows[1], 0x5140);
    const uint32_t top_right = pick_bytes(rows[0], rows[1], 0x7362);
    const uint32_t bottom_left = pick_bytes(rows[2], rows[3], 0x5140);
    const uint32_t bottom_right = pick_bytes(rows[2], rows[3], 0x7362);
    return {{pick_bytes(top_left, bottom_left, 0x5410), pick_bytes(top_left, bottom_left, 0x7632),
             pick_bytes(top_right, bottom_right, 0x5410),
             pick_bytes(top_right, bottom_right, 0x7632)}};
  }
};

}  // namespace weft::portable
