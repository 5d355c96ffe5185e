#include "kernels/portable/delta_tiles.h"

namespace weft::kernels::delta {
namespace {

/// One thread walks along each tile.
template <class T>
struct ComputeGates {
  TileGrid grid;
  Matrix<T> strengths;
  Matrix<T> decays;

  WEFT_INLINE void operator()(Width<1>, int64_t /*row*/, int64_t tile) const {
    double sum = 0;
    int32_t restarts = 0;
    for (int64_t slot = tile * chunk; slot < (tile + 1) * chunk; ++slot) {
      const TileGrid::Token at = grid.token(slot);
      float beta = 0;
      if (grid.is_real(at)) {
        beta = sigmoid(to_float(*strengths.at(at.row, at.head)));
        sum -= exponential(grid.log_rates[at.head]) *
               softplus(to_float(*decays.at(at.row, at.head)) + grid.decay_biases[at.head]);
        restarts += grid.positions[at.row] == 0 ? 1 : 0;
      }
      grid.betas[slot] = beta;
      grid.decay_sums[slot] = sum;
      grid.restarts[slot] = restarts;
    }
  }
};

template <class T, int W>
struct Spread {
  TileGrid grid;
  Matrix<T> q;
  Matrix<T> k;
  Matrix<T> v;
  TypedFactors<T> out;

  WEFT_INLINE void operator()(const Team& team) const {
    const int64_t slot = team.row(0);
    const TileGrid::Token at = grid.token(slot < 0 ? 0 : slot);
    const bool exists = slot >= 0 && at.row >= 0;
    const int64_t row = exists ? at.row : 0;
    const T* query = q.at(row, grid.key_col(at));
    const T* key = k.at(row, grid.key_col(at));
    const int size = exists ? grid.key_size : 0;
    const float q_scale = 1 / sqrtf((dot<W>(team, query, query, size) + length_epsilon) *
                                    static_cast<float>(grid.key_size));
    const float k_scale = 1 / sqrtf(dot<W>(team, key, key, size) + length_epsilon);
    if (slot < 0) return;

    const float beta = grid.betas[slot];
    const float a = grid.from_start(slot);
    const float b = grid.to_end(slot);
    const auto read = [&](float scale, const T* from) {
      return exists ? times(scale, load<W>(from)) : repeated<W>(0);
    };
    team.each_pack<W>(grid.key_size, [&](int, int col) {
      const Floats<W> unit_q = read(q_scale, query + col);
      const Floats<W> unit_k = read(k_scale, key + col);
      store(out.q.at(slot, col), unit_q);
      store(out.k.at(slot, col), unit_k);
      store(out.reading_q.at(slot, col), times(a, unit_q));
      store(out.writing_k.at(slot, col), times(b, unit_k));
      store(out.erasing_k.at(slot, col), times(-beta * a, unit_k));
    });
    team.each_pack<W>(grid.value_size, [&](int, int col) {
      store(out.written_v.at(slot, col), read(beta, v.at(row, at.head * grid.value_size + col)));
    });
  }
};

template <class T>
struct Mask {
  TileGrid grid;
  Matrix<float> kk;
  Matrix<float> qk;
  Matrix<float> a;
  Matrix<T> p;

  WEFT_INLINE void operator()(Width<1>, int64_t slot, int64_t col) const {
    const int64_t earlier = slot - slot % chunk + col;
    const float decay = grid.between(earlier, slot);
    *a.at(slot, col) = earlier < slot ? grid.betas[slot] * decay * *kk.at(slot, col) : 0;
    *p.at(slot, col) = round_to<T>(decay * *qk.at(slot, col));
  }
};

/// Forward substitution. Each thread keeps one column of the inverse in its registers.
template <class T>
struct Invert {
  const float* a;
  T* inverse;

  WEFT_INLINE void operator()(Width<1>, int64_t tile, int64_t col) const {
    const float* own = a + tile * chunk * chunk;
    float column[chunk];
    WEFT_UNROLL
    for (int row = 0; row < chunk; ++row) {
      float value = row == col ? 1 : 0;
      WEFT_UNROLL
      for (int before = 0; before < row; ++before)
        value -= own[row * chunk + before] * column[before];
      column[row] = value;
    }
    WEFT_UNROLL
    for (int row = 0; row < chunk; ++row) {
      inverse[(tile * chunk + row) * chunk + col] = round_to<T>(column[row]);
    }
  }
};

/// Its rows are whole states.
template <class T>
struct Advance {
  TileGrid grid;
  int64_t first_tile;
  Matrix<float> running;
  Matrix<T> states;
  bool adds;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t tile, int64_t col) const {
    const Floats<W> state = load<W>(running.at(tile, col));
    Floats<W> next = times(grid.from_start((first_tile + tile + 1) * chunk - 1), state);
    if (adds) next += load<W>(states.at(tile, col));
    store(states.at(tile, col), state);
    store(running.at(tile, col), next);
  }
};

template <class T>
struct Retile {
  TileGrid grid;
  Matrix<T> rows;
  Matrix<T> tiled;
  bool to_tiles;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t slot, int64_t col) const {
    const TileGrid::Token at = grid.token(slot);
    T* in_row = rows.at(at.row < 0 ? 0 : at.row, at.head * grid.value_size + col);
    if (to_tiles) {
      store(tiled.at(slot, col), at.row < 0 ? repeated<W>(0) : load<W>(in_row));
    } else if (at.row >= 0) {
      store(in_row, load<W>(tiled.at(slot, col)));
    }
  }
};

}  // namespace

void compute_gates(Stream& stream, const Tiles& tiles) {
  const Launch launch(stream, "delta_gates", {5 * tiles.gates.betas.bytes()});
  if (launch.dry()) return;
  with_float_type(tiles.in.q.dtype, [&]<class T>(T) {
    launch_packs<1>(stream, "delta_gates", {1, tiles.count()},
                    ComputeGates<T>{TileGrid(tiles), tiles.in.strengths, tiles.in.decays});
  });
}

void spread(Stream& stream, const Tiles& tiles, const Factors& out) {
  const DeltaRows& in = tiles.in;
  const Launch launch(stream, "delta_spread",
                      {bytes_of({in.q, in.k, in.v, out.written_v}) + 5 * out.q.bytes()});
  if (launch.dry()) return;
  with_head_packs(tiles, {in.q, in.k, in.v}, [&]<class T, int W>(T, Width<W>, int lanes) {
    for_each_team<most_lanes>(
        stream, "delta_spread", {out.q.rows, out.q.cols, out.q.rows, lanes},
        Spread<T, W>{TileGrid(tiles), in.q, in.k, in.v, TypedFactors<T>(out)});
  });
}

void mask(Stream& stream, const Tiles& tiles, const Tensor& kk, const Tensor& qk, const Tensor& a,
          const Tensor& p) {
  const Launch launch(stream, "delta_mask", {bytes_of({kk, qk, a, p})});
  if (launch.dry()) return;
  with_float_type(p.dtype, [&]<class T>(T) {
    launch_packs<1>(stream, "delta_mask", {p.rows, chunk}, Mask<T>{TileGrid(tiles), kk, qk, a, p});
  });
}

void invert(Stream& stream, const Tensor& a, const Tensor& inverse) {
  const Launch launch(stream, "delta_invert", {bytes_of({a, inverse}), a.size() * chunk});
  if (launch.dry()) return;
  with_float_type(inverse.dtype, [&]<class T>(T) {
    launch_packs<1>(stream, "delta_invert", {a.rows / chunk, chunk},
                    Invert<T>{a.as<float>(), inverse.as<T>()});
  });
}

void advance(Stream& stream, const Tiles& tiles, int64_t index, const Tensor& running,
             const Tensor& states, bool adds) {
  const Launch launch(stream, "delta_advance", {bytes_of({running, running, states})});
  if (launch.dry()) return;
  const Area area{tiles.per_chunk(), states.size() / tiles.per_chunk()};
  const Tensor wide_rows = running.reshaped(area.rows, area.cols);
  const Tensor narrow_rows = states.reshaped(area.rows, area.cols);
  with_float_type(states.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(
        stream, "delta_advance", area, aligned<wide<T>>({wide_rows, narrow_rows}),
        Advance<T>{TileGrid(tiles), index * area.rows, wide_rows, narrow_rows, adds});
  });
}

void retile(Stream& stream, const Tiles& tiles, Towards direction, const Tensor& rows,
            const Tensor& tiled) {
  const Launch launch(stream, "delta_retile", {bytes_of({rows, tiled})});
  if (launch.dry()) return;
  with_float_type(rows.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, "delta_retile", {tiled.rows, tiled.cols},
                           aligned<wide<T>>({rows, tiled}),
                           Retile<T>{TileGrid(tiles), rows, tiled, direction == Towards::tiles});
  });
}

}  // namespace weft::kernels::delta
