// The counter-based Philox generator, and the dropout mask built on it.
#pragma once

#ifdef __CUDACC__
#include <cuda_runtime_api.h>
#define R123_CUDA_DEVICE __host__ __device__
#endif
#define R123_USE_SSE 0  // Philox needs no intrinsics, and their headers are slow to compile.
#include <Random123/philox.h>

#include <cmath>

#include "kernels/portable/pack.h"
#include "kernels/random.h"

namespace weft::portable {

/// A stream of random bits. Different constructor arguments give independent streams.
class RandomBits {
 public:
  enum class Use : uint32_t { normal, dropout };

  RandomBits(uint64_t seed, Use use, uint64_t number, uint32_t site = 0) {
    const philox4x32_ctr_t mixed =
        philox4x32_R(rounds, {{low(number), high(number), site, static_cast<uint32_t>(use)}},
                     {{low(seed), high(seed)}});
    key_ = {{mixed.v[0], mixed.v[1]}};
  }

  /// Returns the four random words for a counter, in the member `v`.
  WEFT_INLINE philox4x32_ctr_t operator()(uint32_t a, uint32_t b, uint32_t c, uint32_t d) const {
    return philox4x32_R(rounds, {{a, b, c, d}}, key_);
  }

  static constexpr uint32_t low(uint64_t x) { return static_cast<uint32_t>(x); }
  static constexpr uint32_t high(uint64_t x) { return static_cast<uint32_t>(x >> 32); }

 private:
  static constexpr unsigned rounds = 10;
  philox4x32_key_t key_{};
};

/// Each element consumes 16 random bits, so one Philox call serves eight columns.
class DropoutMask {
 public:
  /// Identifies a row of the mask by global indices, which do not depend on the parallel layout.
  struct Row {
    int64_t sample;
    int64_t position;
    int64_t head = 0;
  };

  DropoutMask(const Dropout& dropout)
      : bits_(dropout.seed, RandomBits::Use::dropout, dropout.step, dropout.site),
        threshold_(static_cast<uint32_t>(std::lround(dropout.rate * 65536))),
        scale_(dropout.rate < 1 ? 1 / (1 - dropout.rate) : 0) {}

  WEFT_INLINE explicit operator bool() const { return scale_ != 1; }

  /// Returns the factor, 0 or 1 / (1 - rate), for each of W columns from `col`, which must be a
  /// multiple of W.
  template <int W>
  WEFT_INLINE Floats<W> factors(const Row& row, int64_t col) const {
    uint32_t draws[W];
    WEFT_UNROLL
    for (int first = 0; first < W; first += 8) {
      const philox4x32_ctr_t words =
          bits_(RandomBits::low((col + first) >> 3), RandomBits::low(row.position),
                RandomBits::low(row.sample), RandomBits::low(row.head));
      WEFT_UNROLL
      for (int i = 0; i < (W < 8 ? W : 8); ++i) {
        const int place = W < 8 ? static_cast<int>(col & 7) + i : i;
        // A dynamic array index would spill the words from GPU registers to local memory.
        const uint32_t word = place < 4 ? (place < 2 ? words.v[0] : words.v[1])
                                        : (place < 6 ? words.v[2] : words.v[3]);
        draws[first + i] = place % 2 == 0 ? word & 0xffff : word >> 16;
      }
    }
    const float scale = scale_;
    return generate<W>([&](int i) { return draws[i] < threshold_ ? 0 : scale; });
  }

 private:
  RandomBits bits_;
  uint32_t threshold_;
  float scale_;
};

/// The kernel-side view of TokenRows, which maps a row to its sample and position.
class TokenPlaces {
 public:
  TokenPlaces(const TokenRows& rows)
      : first_sample_(rows.first_sample),
        samples_(rows.samples.as<int32_t>()),
        positions_(rows.positions.as<int32_t>()) {}

  WEFT_INLINE DropoutMask::Row operator()(int64_t row) const {
    if (samples_ == nullptr) return {first_sample_ + row, 0};
    return {first_sample_ + samples_[row], positions_[row]};
  }

 private:
  int64_t first_sample_;
  const int32_t* samples_;
  const int32_t* positions_;
};

}  // namespace weft::portable
