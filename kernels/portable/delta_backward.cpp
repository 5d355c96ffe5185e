#include "kernels/portable/delta_tiles.h"

namespace weft::kernels::delta {
namespace {

struct GateSums {
  explicit GateSums(const GateGradients& gradients)
      : betas(gradients.betas.as<float>()),
        decay_sums(gradients.decay_sums.as<float>()),
        last_sum(gradients.last_sum.as<float>()) {}

  float* betas;
  float* decay_sums;
  float* last_sum;
};

template <class T>
struct MaskBackward {
  TileGrid grid;
  Matrix<float> kk;
  Matrix<float> qk;
  Matrix<float> minus_d_a;
  Matrix<float> d_p;
  Matrix<T> d_kk;
  Matrix<T> d_qk;
  GateSums d_gates;

  WEFT_INLINE void operator()(const Team& team) const {
    const int64_t slot = team.row(0);
    float d_beta = 0;
    float d_sum = 0;
    team.each_pack<1>(slot < 0 ? 0 : chunk, [&](int, int col) {
      const int64_t earlier = slot - slot % chunk + col;
      const float decay = grid.between(earlier, slot);
      const float d_scores = decay * *d_p.at(slot, col);
      const float d_scaled = earlier < slot ? -decay * *minus_d_a.at(slot, col) : 0;
      const float d_keys = grid.betas[slot] * d_scaled;
      // On the diagonal D is constant.
      const float d_log =
          earlier < slot ? d_scores * *qk.at(slot, col) + d_keys * *kk.at(slot, col) : 0;
      d_beta += d_scaled * *kk.at(slot, col);
      d_sum += d_log;
      *d_qk.at(slot, col) = round_to<T>(d_scores);
      *d_kk.at(slot, col) = round_to<T>(d_keys);
      *d_p.at(slot, col) = d_log;
    });
    d_beta = team.sum(d_beta);
    d_sum = team.sum(d_sum);
    if (slot < 0 || team.lane > 0) return;
    d_gates.betas[slot] = d_beta;
    d_gates.decay_sums[slot] = d_sum;
  }
};

template <class T, int W>
struct SpreadBackward {
  TileGrid grid;
  Matrix<T> q;
  Matrix<T> k;
  Matrix<T> v;
  TypedFactors<T> d;
  Matrix<float> d_log_pairs;
  GateSums d_gates;
  Matrix<T> d_v;

  WEFT_INLINE void operator()(const Team& team) const {
    const int64_t slot = team.row(0) < 0 ? 0 : team.row(0);
    const TileGrid::Token at = grid.token(slot);
    const bool exists = team.row(0) >= 0 && at.row >= 0;
    const int key_size = exists ? grid.key_size : 0;
    const int value_size = exists ? grid.value_size : 0;
    const int64_t row = exists ? at.row : 0;
    const int64_t value_col = at.head * grid.value_size;
    const float read = dot<W>(team, d.reading_q.at(slot, 0), q.at(slot, 0), key_size);
    const float written = dot<W>(team, d.writing_k.at(slot, 0), k.at(slot, 0), key_size);
    const float erased = dot<W>(team, d.erasing_k.at(slot, 0), k.at(slot, 0), key_size);
    const float valued = dot<W>(team, d.written_v.at(slot, 0), v.at(row, value_col), value_size);
    const int64_t index = slot % chunk;
    float as_earlier = 0;
    team.each_pack<1>(exists ? chunk : 0, [&](int, int later) {
      as_earlier += *d_log_pairs.at(slot - index + later, index);
    });
    as_earlier = team.sum(as_earlier);
    if (team.row(0) < 0) return;

    const float beta = grid.betas[slot];
    const float a = grid.from_start(slot);
    const float b = grid.to_end(slot);
    team.each_pack<W>(key_size, [&](int, int col) {
      Floats<W> d_q = load<W>(d.q.at(slot, col));
      d_q += times(a, load<W>(d.reading_q.at(slot, col)));
      store(d.q.at(slot, col), d_q);
      Floats<W> d_k = load<W>(d.k.at(slot, col));
      d_k += times(b, load<W>(d.writing_k.at(slot, col)));
      d_k += times(-beta * a, load<W>(d.erasing_k.at(slot, col)));
      store(d.k.at(slot, col), d_k);
    });
    team.each_pack<W>(value_size, [&](int, int col) {
      store(d_v.at(row, value_col + col), times(beta, load<W>(d.written_v.at(slot, col))));
    });
    if (team.lane > 0) return;
    const float through_b = index < chunk - 1 ? b * written : 0;
    d_gates.betas[slot] += valued - a * erased;
    d_gates.decay_sums[slot] += a * (read - beta * erased) - through_b - as_earlier;
    d_gates.last_sum[slot] = through_b;
  }
};

/// One team takes each key head of each row, and sums over the value heads that share it.
template <class T, int W>
struct NormaliseBackward {
  TileGrid grid;
  Divider by_row;
  Divider by_sample;
  int64_t group;
  float length;
  Matrix<T> x;
  Matrix<T> d_tiled;
  Matrix<T> d_x;

  WEFT_INLINE void operator()(const Team& team) const {
    const int size = team.row(0) < 0 ? 0 : grid.key_size;
    const Divider::Result head = by_row(size > 0 ? team.row(0) : 0);
    const Divider::Result token = by_sample(head.quotient);
    const int64_t tile = token.remainder / chunk * grid.per_chunk + token.quotient * grid.heads +
                         head.remainder * group;
    const int64_t slot = tile * chunk + token.remainder % chunk;
    const T* own = x.at(head.quotient, head.remainder * grid.key_size);
    const float inverse_square = 1 / (dot<W>(team, own, own, size) + length_epsilon);
    float along = 0;
    for (int64_t member = 0; member < group; ++member) {
      along += dot<W>(team, own, d_tiled.at(slot + member * chunk, 0), size);
    }
    team.each_pack<W>(size, [&](int, int col) {
      Floats<W> sum = times(-along * inverse_square, load<W>(own + col));
      for (int64_t member = 0; member < group; ++member) {
        sum += load<W>(d_tiled.at(slot + member * chunk, col));
      }
      store(d_x.at(head.quotient, head.remainder * grid.key_size + col),
            times(length * sqrtf(inverse_square), sum));
    });
  }
};

/// One thread walks back along each tile.
template <class T>
struct GatesBackward {
  TileGrid grid;
  GateSums d_gates;
  const float* state_dots;
  Matrix<T> decays;
  Matrix<T> d_strengths;
  Matrix<T> d_decays;
  Matrix<float> terms;

  WEFT_INLINE void operator()(Width<1>, int64_t /*row*/, int64_t tile) const {
    const int64_t first = tile * chunk;
    float d_g = grid.from_start(first + chunk - 1) * state_dots[tile];
    for (int64_t slot = first; slot < first + chunk; ++slot) d_g += d_gates.last_sum[slot];
    float d_log_rate = 0;
    float d_bias = 0;
    for (int64_t slot = first + chunk - 1; slot >= first; --slot) {
      d_g += d_gates.decay_sums[slot];
      const TileGrid::Token at = grid.token(slot);
      if (at.row < 0) continue;
      // Nothing decays before a sequence starts, so the sum there is only rounding error.
      if (grid.positions[at.row] == 0) d_g = 0;
      const float beta = grid.betas[slot];
      const float x = to_float(*decays.at(at.row, at.head)) + grid.decay_biases[at.head];
      const float d_softplus = grid.is_real(at) ? -exponential(grid.log_rates[at.head]) * d_g : 0;
      d_log_rate += d_softplus * softplus(x);
      d_bias += d_softplus * sigmoid(x);
      *d_decays.at(at.row, at.head) = round_to<T>(d_softplus * sigmoid(x));
      *d_strengths.at(at.row, at.head) = round_to<T>(d_gates.betas[slot] * beta * (1 - beta));
    }
    *terms.at(0, tile) = d_log_rate;
    *terms.at(1, tile) = d_bias;
  }
};

}  // namespace

void mask_backward(Stream& stream, const Tiles& tiles, const MaskGradients& tensors,
                   const GateGradients& d_gates) {
  const char* label = "delta_mask_backward";
  const Launch launch(stream, label, {5 * tensors.kk.bytes() + 2 * tensors.d_kk.bytes()});
  if (launch.dry()) return;
  const int64_t slots = tensors.kk.rows;
  with_float_type(tensors.d_kk.dtype, [&]<class T>(T) {
    for_each_team<most_lanes>(
        stream, label, {slots, chunk, slots, lanes_for(chunk, 2, warp_size)},
        MaskBackward<T>{TileGrid(tiles), tensors.kk, tensors.qk, tensors.minus_d_a, tensors.d_p,
                        tensors.d_kk, tensors.d_qk, GateSums(d_gates)});
  });
}

void spread_backward(Stream& stream, const Tiles& tiles, const Factors& factors,
                     const Factors& gradients, const Tensor& d_log_pairs,
                     const GateGradients& d_gates, const Tensor& d_v) {
  const char* label = "delta_spread_backward";
  const Tensor& q = factors.q;
  const Launch launch(stream, label, {9 * q.bytes() + 3 * d_v.bytes() + d_log_pairs.bytes()});
  if (launch.dry()) return;
  with_head_packs(tiles, {tiles.in.v, d_v}, [&]<class T, int W>(T, Width<W>, int lanes) {
    for_each_team<most_lanes>(
        stream, label, {q.rows, q.cols, q.rows, lanes},
        SpreadBackward<T, W>{TileGrid(tiles), q, factors.k, tiles.in.v, TypedFactors<T>(gradients),
                             d_log_pairs, GateSums(d_gates), d_v});
  });
}

void normalise_backward(Stream& stream, const Tiles& tiles, float length, const Tensor& x,
                        const Tensor& d_tiled, const Tensor& d_x) {
  const char* label = "delta_normalise_backward";
  const Launch launch(stream, label, {bytes_of({x, d_tiled, d_x})});
  if (launch.dry()) return;
  const GatedDelta& rule = tiles.rule;
  const int64_t heads = x.rows * rule.key_heads;
  with_head_packs(tiles, {x, d_x}, [&]<class T, int W>(T, Width<W>, int lanes) {
    for_each_team<most_lanes>(
        stream, label, {heads, rule.key_size, heads, lanes},
        NormaliseBackward<T, W>{TileGrid(tiles), Divider(rule.key_heads), Divider(rule.length),
                                rule.value_heads / rule.key_heads, length, x, d_tiled, d_x});
  });
}

void gates_backward(Stream& stream, const Tiles& tiles, const GateGradients& d_gates,
                    const Tensor& state_dots, const DeltaRows& d_in, const Tensor& terms) {
  const char* label = "delta_gates_backward";
  const Launch launch(stream, label, {6 * d_gates.betas.bytes()});
  if (launch.dry()) return;
  with_float_type(tiles.in.q.dtype, [&]<class T>(T) {
    launch_packs<1>(stream, label, {1, tiles.count()},
                    GatesBackward<T>{TileGrid(tiles), GateSums(d_gates), state_dots.as<float>(),
                                     tiles.in.decays, d_in.strengths, d_in.decays, terms});
  });
}

}  // namespace weft::kernels::delta
