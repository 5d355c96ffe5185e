#include "kernels/random.h"

#include "kernels/portable/launch.h"
#include "kernels/portable/philox.h"

namespace weft::kernels {
namespace {

using namespace portable;

/// Returns the natural logarithm of x, which must be positive and not subnormal.
WEFT_INLINE float logarithm(float x) {
  // Writes x = m * 2^e with m between 1 / sqrt(2) and sqrt(2), and then uses the series of ln m = 2
  // atanh((m - 1) / (m + 1)).
  const int32_t e = static_cast<int32_t>(bits_of(x) - bits_of(0.70710678F)) >> 23;
  const float m = from_bits(bits_of(x) - (static_cast<uint32_t>(e) << 23));
  const float s = (m - 1) / (m + 1);
  return static_cast<float>(e) * 0.69314718F +
         s * polynomial(s * s, 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
}

/// Turns two random words into two normal draws with the Box-Muller transform.
WEFT_INLINE void draw_pair(uint32_t a, uint32_t b, float deviation, float& first, float& second) {
  const float uniform = (static_cast<float>(static_cast<int32_t>(a >> 1)) + 0.5F) * 0x1p-31F;
  const float radius = deviation * sqrtf(-2 * logarithm(uniform));
  // The angle is within 45 degrees of 0, and the two lowest bits of `b` reflect it into any quarter
  // of the circle.
  const float angle = static_cast<float>(static_cast<int32_t>(b)) * (0.78539816F * 0x1p-31F);
  const float square = angle * angle;
  const float sine =
      angle * polynomial(square, 1.0F, -1.0F / 6, 1.0F / 120, -1.0F / 5040, 1.0F / 362880);
  const float cosine = polynomial(square, 1.0F, -1.0F / 2, 1.0F / 24, -1.0F / 720, 1.0F / 40320);
  const float along = from_bits(bits_of(cosine) ^ b << 31);
  first = radius * ((b & 2) != 0 ? sine : along);
  second = radius * ((b & 2) != 0 ? along : sine);
}

/// Work is divided into aligned blocks of draw indices rather than of columns, so that a draw is
/// computed identically however the tensor is sharded.
struct FillNormal {
  static constexpr int calls = on_gpu ? 1 : 16;
  static constexpr int block = 4 * calls;

  RandomBits bits;
  NormalDraw draw;
  Matrix<float> out;
  int64_t cols;

  WEFT_INLINE void operator()(Width<1>, int64_t row, int64_t block_in_row) const {
    const int64_t row_start = draw.first_index + row * draw.index_stride;
    const int64_t start = (row_start / block + block_in_row) * block;
    float draws[block];
    each_element<calls>([&](int i) {
      const int64_t call = start / 4 + i;
      const philox4x32_ctr_t words = bits(RandomBits::low(call), RandomBits::high(call), 0, 0);
      draw_pair(words.v[0], words.v[1], draw.deviation, draws[4 * i], draws[4 * i + 1]);
      draw_pair(words.v[2], words.v[3], draw.deviation, draws[4 * i + 2], draws[4 * i + 3]);
    });
    WEFT_UNROLL
    for (int i = 0; i < block; ++i) {
      const int64_t col = start + i - row_start;
      if (col >= 0 && col < cols) *out.at(row, col) = draws[i];
    }
  }
};

}  // namespace

void fill_normal(Stream& stream, const NormalDraw& draw, const Tensor& out) {
  expect(out.dtype == DType::fp32 && draw.first_index >= 0 && draw.index_stride >= 0,
         "normal draws in fp32, numbered from 0 up");
  if (out.size() == 0) return;
  const Launch launch(stream, "fill_normal", {out.bytes(), 0});
  if (launch.dry()) return;
  const Tensor area = out.contiguous() && draw.index_stride == out.cols ? out.flat() : out;
  const RandomBits bits(draw.seed, RandomBits::Use::normal, draw.purpose);
  launch_packs<1>(stream, "fill_normal", {area.rows, divide_up(area.cols, FillNormal::block) + 1},
                  FillNormal{bits, draw, area, area.cols});
}

}  // namespace weft::kernels
