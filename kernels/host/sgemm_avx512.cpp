#ifdef __x86_64__
#include <immintrin.h>

#define WEFT_VECTOR_TARGET [[gnu::target("avx512f")]]
#include "kernels/host/packed_sgemm.h"

namespace weft::host {
namespace {

struct Avx512 {
  using Vector = __m512;
  static constexpr int lanes = 16;
  static constexpr int panel_vectors = 4;
  static constexpr int64_t block_cols = 512;

  static __mmask16 first_lanes(int64_t count) {
    return static_cast<__mmask16>((1U << std::clamp<int64_t>(count, 0, lanes)) - 1);
  }
  WEFT_VECTOR_TARGET static Vector load(const float* from, int64_t count) {
    return _mm512_maskz_loadu_ps(first_lanes(count), from);
  }
  WEFT_VECTOR_TARGET static void store(float* to, Vector values, int64_t count) {
    _mm512_mask_storeu_ps(to, first_lanes(count), values);
  }
  WEFT_VECTOR_TARGET static Vector repeated(float value) { return _mm512_set1_ps(value); }
  WEFT_VECTOR_TARGET static Vector multiply_add(Vector a, Vector b, Vector sum) {
    return _mm512_fmadd_ps(a, b, sum);
  }

  /// Takes four rounds, each of which interleaves the upper half of the rows with the lower half.
  WEFT_VECTOR_TARGET static void transpose(Vector (&square)[lanes]) {
    const __m512i left = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i right = _mm512_add_epi32(left, _mm512_set1_epi32(lanes / 2));
    WEFT_UNROLLED
    for (int round = 0; round < 4; ++round) {
      Vector next[lanes];
      WEFT_UNROLLED
      for (int i = 0; i < lanes; ++i) {
        next[i] = _mm512_permutex2var_ps(square[i / 2], i % 2 == 0 ? left : right,
                                         square[i / 2 + lanes / 2]);
      }
      WEFT_UNROLLED
      for (int i = 0; i < lanes; ++i) square[i] = next[i];
    }
  }
};

}  // namespace

void sgemm_avx512(const kernels::Gemm& product, PackedOperands& scratch) {
  PackedSgemm<Avx512>::multiply(product, scratch);
}

}  // namespace weft::host
#endif
