// A team is the group of threads that cooperate on one row, and each of its threads is a lane. A
// team is at most a thread block on a GPU, and is a single thread on a CPU.
#pragma once

#include "kernels/portable/math.h"
#include "kernels/portable/pack.h"

namespace weft::portable {

constexpr int warp_size = 32;

/// A team processes one row per turn. Every lane must run all `turns` and reach every reduction and
/// barrier, even when its team has no row.
struct Team {
  int64_t index;
  int64_t count;
  int64_t rows;
  int64_t turns;
#ifdef __CUDACC__
  int lane;
  int lanes;
#else
  static constexpr int lane = 0;
  static constexpr int lanes = 1;
#endif

  /// False for the surplus teams that pad a GPU's last thread block.
  WEFT_INLINE bool exists() const { return index < count; }

  /// Returns the team's row for this turn, or -1. On a GPU, neighbouring teams take neighbouring
  /// rows. On a CPU, each team takes a contiguous range.
  WEFT_INLINE int64_t row(int64_t turn) const {
    const int64_t row = on_gpu ? turn * count + index : index * turns + turn;
    return exists() && turn < turns && row < rows ? row : -1;
  }

  /// Like `row`, but a GPU visits the rows last to first, for kernels that allow any order. The
  /// last rows are the likeliest to be cached from the previous kernel, and the first rows are then
  /// left in the cache for the next one.
  WEFT_INLINE int64_t row_from_end(int64_t turn) const {
    const int64_t index = row(turn);
    return on_gpu && index >= 0 ? rows - 1 - index : index;
  }

  /// Calls `body(slot, col)` for this lane's packs among `cols` columns, a multiple of W. With
  /// Slots > 0, a lane has at most that many packs and the loop is unrolled, so `slot` can index an
  /// array in registers.
  template <int W, int Slots = 0, class Body>
  WEFT_INLINE void each_pack(int cols, const Body& body) const {
    if constexpr (Slots == 0) {
      for (int col = lane * W; col < cols; col += lanes * W) body(0, col);
    } else {
      WEFT_UNROLL
      for (int slot = 0; slot < Slots; ++slot) {
        const int col = (slot * lanes + lane) * W;
        if (col < cols) body(slot, col);
      }
    }
  }

#ifdef __CUDACC__
  /// All-reduces `value` across the team in a fixed order, so that every lane gets the same result.
  template <class Value, class Combine>
  WEFT_INLINE Value reduce(Value value, Value neutral, const Combine& combine) const {
    value = reduce_in_warp(value, lanes, combine);
    if (lanes <= warp_size) return value;
    __shared__ Value of_warp[warp_size];
    const int place = lane & (warp_size - 1);
    if (place == 0) of_warp[lane / warp_size] = value;
    __syncthreads();
    value = place * warp_size < lanes ? of_warp[place] : neutral;
    __syncthreads();
    return reduce_in_warp(value, warp_size, combine);
  }

  template <class Value, class Combine>
  WEFT_INLINE static Value reduce_in_warp(Value value, int lanes, const Combine& combine) {
    WEFT_UNROLL
    for (int distance = 1; distance < warp_size; distance *= 2) {
      if (distance >= lanes) break;
      uint32_t words[sizeof(Value) / 4];
      memcpy(words, &value, sizeof value);
      each_element<sizeof(Value) / 4>(
          [&](int i) { words[i] = __shfl_xor_sync(~0U, words[i], distance); });
      Value other;
      memcpy(&other, words, sizeof other);
      value = combine(value, other);
    }
    return value;
  }

  WEFT_INLINE void barrier() const { __syncthreads(); }

  /// Makes the lane count a compile-time constant, so that the slots' offsets need no registers.
  WEFT_INLINE void assume_lanes(int known) { lanes = known; }
#else
  template <class Value, class Combine>
  WEFT_INLINE Value reduce(Value value, Value, const Combine&) const {
    return value;
  }

  WEFT_INLINE void barrier() const {}
  WEFT_INLINE void assume_lanes(int) const {}
#endif

  template <class Value>
  WEFT_INLINE Value sum(Value value) const {
    return reduce(value, Value{}, [](Value a, const Value& b) {
      a += b;
      return a;
    });
  }

  WEFT_INLINE float max(float value) const {
    return reduce(value, -FLT_MAX, [](float a, float b) { return larger(a, b); });
  }
};

/// The number of packs that a lane keeps in registers. It is 0 on a CPU, which relies on its cache.
constexpr int slots_on_gpu(int slots) { return on_gpu ? slots : 0; }

/// Returns the fewest lanes, up to `most`, that cover `packs` with `slots` packs each. The count is
/// rounded up to a power of two within a warp, and to whole warps beyond that.
constexpr int lanes_for(int64_t packs, int slots, int most) {
  const int64_t lanes = std::min<int64_t>(divide_up(packs, slots), most);
  if (!on_gpu) return 1;
  return static_cast<int>(lanes > warp_size ? round_up(lanes, warp_size)
                                            : std::bit_ceil(static_cast<uint64_t>(lanes)));
}

/// One lane's part of a row. It is loaded once into `Slots` packs of registers or, if Slots is 0,
/// reloaded on every use.
template <class T, int W, int Slots>
struct HeldRow {
  const T* data;
  Packed<T, W> packs[Slots > 0 ? Slots : 1];

  template <Reuse reuse = Reuse::likely>
  WEFT_INLINE void fetch(const Team& team, const T* row, int cols) {
    data = row;
    if constexpr (Slots > 0) {
      team.each_pack<W, Slots>(cols, [&](int slot, int col) {
        packs[slot] = Packed<T, W>::template read<reuse>(row + col);
      });
    }
  }

  WEFT_INLINE Floats<W> get(int slot, int col) const {
    return Slots > 0 ? packs[slot].unpack() : load<W>(data + col);
  }
};

/// One lane's running sum or maximum over packs. A CPU keeps a vector of accumulators, and reduces
/// it only at the end.
template <int W, class Value = float>
class Fold {
 public:
  WEFT_INLINE explicit Fold(Value start = 0) {
    each_element<size>([&](int i) { values_[i] = start; });
  }

  template <class Element>
  WEFT_INLINE void add(const Element& element) {
    each_element<W>([&](int i) { values_[on_gpu ? 0 : i] += element(i); });
  }

  WEFT_INLINE void raise(const Floats<W>& pack) {
    each_element<W>(
        [&](int i) { values_[on_gpu ? 0 : i] = larger(values_[on_gpu ? 0 : i], pack[i]); });
  }

  WEFT_INLINE Value sum() const {
    return fold<size>(values_, [](Value a, Value b) { return a + b; });
  }

  WEFT_INLINE Value max() const {
    return fold<size>(values_, [](Value a, Value b) { return larger(a, b); });
  }

 private:
  static constexpr int size = on_gpu ? 1 : W;  // NOLINT(bugprone-branch-clone): W may be 1.

  template <int N, class Combine>
  WEFT_INLINE static Value fold(const Value* values, [[maybe_unused]] const Combine& combine) {
    if constexpr (N == 1) {
      return values[0];
    } else {
      Value half[N / 2];
      each_element<N / 2>([&](int i) { half[i] = combine(values[i], values[i + N / 2]); });
      return fold<N / 2>(half, combine);
    }
  }

  Value values_[size];
};

}  // namespace weft::portable
