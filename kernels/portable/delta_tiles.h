// What the forward and backward kernels of delta_steps.h share.
#pragma once

#include "kernels/portable/delta_steps.h"
#include "kernels/portable/launch.h"

namespace weft::kernels::delta {

using namespace portable;

constexpr int most_lanes = 128;
constexpr float length_epsilon = 1e-6F;

/// The kernel-side view of Tiles. A slot is one token of one tile: tile * chunk + its index there.
struct TileGrid {
  explicit TileGrid(const Tiles& tiles)
      : length(tiles.rule.length),
        heads(tiles.rule.value_heads),
        per_chunk(tiles.per_chunk()),
        key_size(narrow(tiles.rule.key_size)),
        value_size(narrow(tiles.rule.value_size)),
        by_heads(heads),
        by_samples(tiles.rule.samples),
        by_group(heads / tiles.rule.key_heads),
        positions(tiles.rule.positions.as<int32_t>()),
        log_rates(tiles.rule.log_rates.as<float>()),
        decay_biases(tiles.rule.decay_biases.as<float>()),
        betas(tiles.gates.betas.as<float>()),
        decay_sums(tiles.gates.decay_sums.as<double>()),
        restarts(tiles.gates.restarts.as<int32_t>()) {}

  struct Token {
    int64_t row;  ///< -1 after the end of the sample.
    int64_t head;
  };

  WEFT_INLINE Token token(int64_t slot) const {
    const Divider::Result head = by_heads(slot / chunk);
    const Divider::Result sample = by_samples(head.quotient);
    const int64_t index = sample.quotient * chunk + slot % chunk;
    return {index < length ? sample.remainder * length + index : -1, head.remainder};
  }

  WEFT_INLINE bool is_real(Token at) const { return at.row >= 0 && positions[at.row] >= 0; }
  WEFT_INLINE int64_t key_col(Token at) const { return by_group(at.head).quotient * key_size; }

  /// How much of what one slot wrote is left at a later slot of the same tile: an entry of D.
  WEFT_INLINE float between(int64_t earlier, int64_t later) const {
    if (earlier > later || restarts[earlier] != restarts[later]) return 0;
    return exponential(static_cast<float>(decay_sums[later] - decay_sums[earlier]));
  }
  /// These two are a and b.
  WEFT_INLINE float from_start(int64_t slot) const {
    return restarts[slot] > 0 ? 0 : exponential(static_cast<float>(decay_sums[slot]));
  }
  WEFT_INLINE float to_end(int64_t slot) const { return between(slot, slot | (chunk - 1)); }

  int64_t length;
  int64_t heads;
  int64_t per_chunk;
  int key_size;
  int value_size;
  Divider by_heads;
  Divider by_samples;
  Divider by_group;
  const int32_t* positions;
  const float* log_rates;
  const float* decay_biases;
  float* betas;
  double* decay_sums;
  int32_t* restarts;
};

template <class T>
struct TypedFactors {
  explicit TypedFactors(const Factors& factors)
      : q(factors.q),
        k(factors.k),
        reading_q(factors.reading_q),
        writing_k(factors.writing_k),
        erasing_k(factors.erasing_k),
        written_v(factors.written_v) {}

  Matrix<T> q, k, reading_q, writing_k, erasing_k, written_v;
};

WEFT_INLINE float softplus(float x) { return larger(x, 0) + log1pf(exponential(-fabsf(x))); }

template <int W>
WEFT_INLINE Floats<W> times(float factor, const Floats<W>& pack) {
  return generate<W>([&](int i) { return factor * pack[i]; });
}

/// Every lane must call this, with a size of 0 if its team has nothing to do.
template <int W, class T>
WEFT_INLINE float dot(const Team& team, const T* a, const T* b, int size) {
  Fold<W> sum;
  team.each_pack<W>(size, [&](int, int col) {
    const Floats<W> x = load<W>(a + col);
    const Floats<W> y = load<W>(b + col);
    sum.add([&](int i) { return x[i] * y[i]; });
  });
  return team.sum(sum.sum());
}

/// Calls `body(T, Width<W>, lanes)` for a kernel that gives each head of a token to one team.
template <class Body>
void with_head_packs(const Tiles& tiles, std::initializer_list<Tensor> rows, const Body& body) {
  const GatedDelta& rule = tiles.rule;
  with_float_type(tiles.in.q.dtype, [&]<class T>(T type) {
    const bool packs_fit =
        rule.key_size % wide<T> == 0 && rule.value_size % wide<T> == 0 && aligned<wide<T>>(rows);
    with_width<wide<T>>(packs_fit, [&]<int W>(Width<W> width) {
      body(type, width, lanes_for(rule.key_size / W, 1, warp_size));
    });
  });
}

}  // namespace weft::kernels::delta
