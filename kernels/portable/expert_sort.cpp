// Counts the router's choices and sorts them by expert. Each thread handles a single expert, so no
// atomics are needed.
#include "kernels/portable/launch.h"
#include "kernels/portable/routing_shapes.h"
#include "kernels/routing.h"

namespace weft::kernels {
namespace {

using namespace portable;

WEFT_INLINE int64_t clamped(int64_t value, int64_t most) {
  return value < 0 ? 0 : (value < most ? value : most);
}

/// Counts choices, with one team for each pair of sample and expert.
struct CountInSamples {
  const int32_t* choices;
  int64_t size;
  const int32_t* starts;  ///< Null if all rows are pooled.
  int64_t top_k;
  Divider by_sample;
  Matrix<int32_t> counts;

  WEFT_INLINE void operator()(const Team& team) const {
    const Divider::Result at = by_sample(team.index);
    int64_t first = 0;
    int length = team.exists() ? static_cast<int>(size) : 0;
    if (team.exists() && starts != nullptr) {
      first = starts[at.quotient] * top_k;
      length = static_cast<int>(starts[at.quotient + 1] * top_k - first);
    }
    int32_t count = 0;
    team.each_pack<1>(length, [&](int, int i) { count += choices[first + i] == at.remainder; });
    count = team.sum(count);
    if (team.exists() && team.lane == 0) *counts.at(at.quotient, at.remainder) += count;
  }
};

/// The counting sort splits the choices into runs of consecutive entries. Its kernels launch one
/// row per run and one column per expert.
struct Runs {
  static constexpr int batch = 16;

  const int32_t* choices;
  int64_t size;
  int64_t length;

  /// Calls `body(index, expert)` for each choice of a run, in order. The choices are loaded in
  /// batches, so that a GPU thread does not stall on each one.
  template <class Body>
  WEFT_INLINE void each_choice(int64_t run, const Body& body) const {
    const int64_t end = clamped((run + 1) * length, size);
    int64_t index = run * length;
    for (; index + batch <= end; index += batch) {
      int32_t experts[batch];
      each_element<batch>([&](int i) { experts[i] = choices[index + i]; });
      WEFT_UNROLL
      for (int i = 0; i < batch; ++i) body(index + i, experts[i]);
    }
    for (; index < end; ++index) body(index, choices[index]);
  }
};

struct CountInRuns {
  Runs runs;
  Matrix<int32_t> counts;

  WEFT_INLINE void operator()(Width<1>, int64_t run, int64_t expert) const {
    int32_t count = 0;
    runs.each_choice(run, [&](int64_t, int32_t chosen) { count += chosen == expert; });
    *counts.at(run, expert) = count;
  }
};

/// A thread takes a batch of runs, so that it reads the counts of all earlier ones only once.
struct SumEarlierRuns {
  Matrix<int32_t> counts;
  Matrix<int32_t> earlier;
  int64_t runs;

  WEFT_INLINE void operator()(Width<1>, int64_t batch, int64_t expert) const {
    int32_t sum = 0;
    const int64_t own = batch * Runs::batch;
    int32_t terms[Runs::batch];
    for (int64_t first = 0; first < own; first += Runs::batch) {
      each_element<Runs::batch>([&](int i) { terms[i] = *counts.at(first + i, expert); });
      for (const int32_t term : terms) sum += term;
    }
    each_element<Runs::batch>(
        [&](int i) { terms[i] = *counts.at(clamped(own + i, runs - 1), expert); });
    WEFT_UNROLL
    for (int i = 0; i < Runs::batch; ++i) {
      if (own + i <= runs) *earlier.at(own + i, expert) = sum;
      sum += terms[i];
    }
  }
};

struct GiveSlots {
  Runs runs;
  Matrix<int32_t> earlier;
  const int32_t* totals;
  int32_t* slots;
  int32_t* offsets;

  WEFT_INLINE void operator()(Width<1>, int64_t run, int64_t expert) const {
    int32_t slot = 0;
    for (int64_t other = 0; other < expert; ++other) slot += totals[other];
    if (run == 0) offsets[expert + 1] = slot + totals[expert];
    if (run == 0 && expert == 0) offsets[0] = 0;
    slot += *earlier.at(run, expert);
    runs.each_choice(run, [&](int64_t index, int32_t chosen) {
      if (chosen == expert) slots[index] = slot++;
      if (chosen < 0 && expert == 0) slots[index] = -1;
    });
  }
};

}  // namespace

void add_choice_counts(Stream& stream, const Tensor& choices, const TokenRows& rows,
                       const Tensor& counts) {
  expect(indexes_rows(choices, choices.rows) && counts.dtype == DType::i32,
         "i32 choices and counts");
  if (choices.size() == 0 || counts.size() == 0) return;
  const Launch launch(stream, "add_choice_counts", {bytes_of({choices, counts, counts})});
  if (launch.dry()) return;
  const bool pooled = counts.rows == 1;
  const int64_t size = narrow(choices.size());
  expect(pooled || (rows.starts && absent_or_vector(rows.starts, DType::i32, counts.rows + 1)),
         "an i32 start for each sample, and an end");
  const int64_t typical = divide_up(size, counts.rows);
  for_each_team<1024>(
      stream, "add_choice_counts",
      {counts.size(), typical, counts.size(), lanes_for(typical, 16, 1024)},
      CountInSamples{choices.as<int32_t>(), size, pooled ? nullptr : rows.starts.as<int32_t>(),
                     choices.cols, Divider(counts.cols), counts});
}

void sort_by_expert(Stream& stream, const Tensor& choices, const Tensor& slots,
                    const Tensor& offsets) {
  expect(indexes_rows(choices, choices.rows) && one_for_each(slots, DType::i32, choices),
         "an i32 slot for each choice");
  // A thread reads one run, and one count from every run, so the work is least when the number of
  // runs is close to their length.
  constexpr int64_t most_runs = 512;
  constexpr int64_t shortest_run = 128;
  const int64_t experts = experts_of(offsets);
  const int64_t size = narrow(choices.size());
  const Runs runs{choices.as<int32_t>(), size,
                  round_up(std::max(shortest_run, divide_up(size, most_runs)), Runs::batch)};
  const int64_t count = std::max<int64_t>(divide_up(size, runs.length), 1);
  const Buffer counts = stream.allocate(DType::i32, count, experts);
  const Buffer earlier = stream.allocate(DType::i32, count + 1, experts);
  const Launch launch(stream, "sort_by_expert", {bytes_of({choices, slots, offsets})});
  if (launch.dry()) return;
  launch_packs<1>(stream, "count_in_runs", {count, experts}, CountInRuns{runs, counts});
  launch_packs<1>(stream, "sum_earlier_runs", {count / Runs::batch + 1, experts},
                  SumEarlierRuns{counts, earlier, count});
  launch_packs<1>(stream, "give_slots", {count, experts},
                  GiveSlots{runs, earlier, earlier.row_range(count, 1).as<int32_t>(),
                            slots.as<int32_t>(), offsets.as<int32_t>()});
}

}  // namespace weft::kernels
