// Permutes token rows into their expert slots, and combines the experts' results back into rows.
#include "kernels/portable/launch.h"
#include "kernels/portable/routing_shapes.h"
#include "kernels/routing.h"

namespace weft::kernels {
namespace {

using namespace portable;

/// The number of packs that a GPU thread loads before it uses any, to hide memory latency.
constexpr int batch = on_gpu ? 4 : 1;

template <class Body>
WEFT_INLINE void each_in_batch(const Body& body) {
  WEFT_UNROLL
  for (int i = 0; i < batch; ++i) body(i);
}

/// Copies each row to all of its slots, reading it only once.
template <class T>
struct Permute {
  Matrix<int32_t> slots;
  int top_k;
  Matrix<T> x;
  Matrix<T> sorted;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    const Floats<W> pack = load<W>(x.at(row, col));
    for (int k = 0; k < top_k; ++k) {
      const int32_t slot = *slots.at(row, k);
      if (slot >= 0) store(sorted.at(slot, col), pack);
    }
  }
};

/// The kernel-side view of ExpertResults.
template <class T>
struct Results {
  const int32_t* slots;
  const float* gates;
  int top_k;
  Matrix<T> sorted;
  int parts;
  int64_t part_rows;

  Results(const ExpertResults& results)
      : slots(results.slots.as<int32_t>()),
        gates(results.gates.as<float>()),
        top_k(narrow(results.slots.cols)),
        sorted(results.sorted),
        parts(narrow(results.parts)),
        part_rows(results.sorted.rows / results.parts) {}

  template <int W>
  WEFT_INLINE Packed<T, W> read(int part, int32_t slot, int64_t col) const {
    return Packed<T, W>::template read<Reuse::none>(sorted.at(part * part_rows + slot, col));
  }
};

template <class T>
struct Combine {
  Results<T> results;
  Matrix<T> addend;
  Matrix<T> out;

  template <int W>
  WEFT_INLINE void add_batch(Floats<W>& sum, int part, int64_t row, int first, int64_t col) const {
    const int64_t choice = row * results.top_k + first;
    int32_t slots[batch];
    Packed<T, W> packs[batch]{};
    each_in_batch(
        [&](int i) { slots[i] = first + i < results.top_k ? results.slots[choice + i] : -1; });
    each_in_batch([&](int i) {
      if (slots[i] >= 0) packs[i] = results.template read<W>(part, slots[i], col);
    });
    each_in_batch([&](int i) {
      if (slots[i] < 0) return;
      const float gate = results.gates == nullptr ? 1 : results.gates[choice + i];
      const Floats<W> result = packs[i].unpack();
      each_element<W>([&](int j) { sum[j] += gate * result[j]; });
    });
  }

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    Packed<T, W> kept{};
    if (addend) kept = Packed<T, W>::read(addend.at(row, col));
    Floats<W> sum{};
    for (int part = 0; part < results.parts; ++part) {
      for (int k = 0; k < results.top_k; k += batch) add_batch(sum, part, row, k, col);
    }
    if (addend) sum += kept.unpack();
    store(out.at(row, col), sum);
  }
};

/// One team handles each choice. The teams of one row run concurrently, so they share that row's
/// gradient through the cache.
template <class T, int W>
struct CombineBackward {
  Results<T> results;
  Divider by_row;
  int cols;
  Matrix<T> d_out;
  Matrix<T> d_sorted;
  float* d_gates;

  WEFT_INLINE void do_batch(Fold<W>& d_gate, int64_t choice, int32_t slot, int first,
                            int step) const {
    const auto each = [&](const auto& body) {
      each_in_batch([&](int i) {
        if (first + i * step < cols) body(i, first + i * step);
      });
    };
    const T* d_row = d_out.at(by_row(choice).quotient, 0);
    const float gate = results.gates[choice];
    Packed<T, W> gradients[batch]{};
    Packed<T, W> packs[batch]{};
    each([&](int i, int col) { gradients[i] = Packed<T, W>::read(d_row + col); });
    for (int part = 0; part < results.parts; ++part) {
      each([&](int i, int col) { packs[i] = results.template read<W>(part, slot, col); });
      each([&](int i, int) {
        const Floats<W> gradient = gradients[i].unpack();
        const Floats<W> result = packs[i].unpack();
        d_gate.add([&](int j) { return gradient[j] * result[j]; });
      });
    }
    each([&](int i, int col) {
      const Floats<W> gradient = gradients[i].unpack();
      store(d_sorted.at(slot, col), generate<W>([&](int j) { return gate * gradient[j]; }));
    });
  }

  WEFT_INLINE void operator()(const Team& team) const {
    const int64_t choice = team.row(0);
    const int32_t slot = choice < 0 ? -1 : results.slots[choice];
    const int step = team.lanes * W;
    Fold<W> d_gate;
    for (int col = team.lane * W; slot >= 0 && col < cols; col += batch * step) {
      do_batch(d_gate, choice, slot, col, step);
    }
    const float total = team.sum(d_gate.sum());
    if (choice >= 0 && team.lane == 0) d_gates[choice] = total;
  }
};

bool same_kind_of_rows(const Tensor& a, const Tensor& b) {
  return a.dtype == b.dtype && a.cols == b.cols;
}

void check(const ExpertResults& results, const Tensor& rows) {
  expect(indexes_rows(results.slots, rows.rows) &&
             (!results.gates || one_for_each(results.gates, DType::fp32, results.slots)),
         "i32 slots and fp32 gates for each row");
  expect(results.parts > 0 && results.sorted.rows % results.parts == 0 &&
             same_kind_of_rows(results.sorted, rows),
         "results in equal parts, of the rows' type and width");
}

}  // namespace

void permute(Stream& stream, const Tensor& slots, const Tensor& x, const Tensor& sorted) {
  expect(indexes_rows(slots, x.rows) && same_kind_of_rows(x, sorted),
         "slots for each row, of its type and width");
  if (x.size() == 0) return;
  const Launch launch(stream, "permute", {bytes_of({slots, x, sorted})});
  if (launch.dry()) return;
  with_float_type(x.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, "permute", {x.rows, x.cols}, aligned<wide<T>>({x, sorted}),
                           Permute<T>{slots, narrow(slots.cols), x, sorted});
  });
}

void combine(Stream& stream, const ExpertResults& results, const Tensor& addend,
             const Tensor& out) {
  check(results, out);
  expect(absent_or_like(addend, out), "an addend like the combined rows");
  if (out.size() == 0) return;
  const Launch launch(stream, "combine",
                      {bytes_of({results.slots, results.gates, results.sorted, addend, out}),
                       2 * results.sorted.size()});
  if (launch.dry()) return;
  with_float_type(out.dtype, [&]<class T>(T) {
    for_each_pack<wide<T>>(stream, "combine", {out.rows, out.cols},
                           aligned<wide<T>>({results.sorted, addend, out}),
                           Combine<T>{results, addend, out});
  });
}

void combine_backward(Stream& stream, const ExpertResults& results, const Tensor& d_out,
                      const Tensor& d_sorted, const Tensor& d_gates) {
  check(results, d_out);
  expect(results.gates && one_for_each(d_gates, DType::fp32, results.slots) &&
             same_kind_of_rows(d_sorted, d_out) &&
             d_sorted.rows * results.parts == results.sorted.rows,
         "a gradient for each gate and each slot");
  const int64_t choices = results.slots.size();
  if (choices == 0) return;
  const Launch launch(stream, "combine_backward",
                      {bytes_of({results.sorted, d_out, d_sorted}), 3 * results.sorted.size()});
  if (launch.dry()) return;
  const int cols = narrow(d_out.cols);
  with_float_type(d_out.dtype, [&]<class T>(T) {
    const bool fit = cols % wide<T> == 0 && aligned<wide<T>>({results.sorted, d_out, d_sorted});
    with_width<wide<T>>(fit, [&]<int W>(Width<W>) {
      for_each_team<128, 768>(stream, "combine_backward",
                              {choices, cols, choices, lanes_for(cols / W, batch, warp_size)},
                              CombineBackward<T, W>{results, Divider(results.slots.cols), cols,
                                                    d_out, d_sorted, d_gates.as<float>()});
    });
  });
}

}  // namespace weft::kernels
