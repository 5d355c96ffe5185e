#ifdef __x86_64__
#include <immintrin.h>

#define WEFT_VECTOR_TARGET [[gnu::target("avx2,fma")]]
#include "kernels/host/packed_sgemm.h"

namespace weft::host {
namespace {

struct Avx2 {
  using Vector = __m256;
  static constexpr int lanes = 8;
  static constexpr int panel_vectors = 2;
  static constexpr int64_t block_cols = 256;

  WEFT_VECTOR_TARGET static __m256i first_lanes(int64_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  }
  // Masks serve only the edges, because a masked store is slow on AMD's processors.
  WEFT_VECTOR_TARGET static Vector load(const float* from, int64_t count) {
    return count >= lanes ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, first_lanes(count));
  }
  WEFT_VECTOR_TARGET static void store(float* to, Vector values, int64_t count) {
    count >= lanes ? _mm256_storeu_ps(to, values)
                   : _mm256_maskstore_ps(to, first_lanes(count), values);
  }
  WEFT_VECTOR_TARGET static Vector repeated(float value) { return _mm256_set1_ps(value); }
  WEFT_VECTOR_TARGET static Vector multiply_add(Vector a, Vector b, Vector sum) {
    return _mm256_fmadd_ps(a, b, sum);
  }

  /// Transposes each of the four quarters in two rounds of interleaving, and then swaps two of
  /// them.
  WEFT_VECTOR_TARGET static void transpose(Vector (&square)[lanes]) {
    constexpr int half = lanes / 2;
    Vector next[lanes];
    WEFT_UNROLLED
    for (int round = 0; round < 2; ++round) {
      WEFT_UNROLLED
      for (int i = 0; i < lanes; i += 2) {
        const int first = i / half * half + i % half / 2;
        next[i] = _mm256_unpacklo_ps(square[first], square[first + 2]);
        next[i + 1] = _mm256_unpackhi_ps(square[first], square[first + 2]);
      }
      WEFT_UNROLLED
      for (int i = 0; i < lanes; ++i) square[i] = next[i];
    }
    WEFT_UNROLLED
    for (int i = 0; i < half; ++i) {
      square[i] = _mm256_permute2f128_ps(next[i], next[i + half], 0x20);
      square[i + half] = _mm256_permute2f128_ps(next[i], next[i + half], 0x31);
    }
  }
};

}  // namespace

void sgemm_avx2(const kernels::Gemm& product, PackedOperands& scratch) {
  PackedSgemm<Avx2>::multiply(product, scratch);
}

}  // namespace weft::host
#endif
