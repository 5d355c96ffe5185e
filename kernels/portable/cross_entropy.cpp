// Fused cross-entropy and its gradient. A team handles one row of logits at a time. On a GPU it
// keeps the start of the row (called the head here) in registers between the softmax sum and the
// gradient. So few rows are in flight that the rest of the row is still in the cache when it is
// read again.
#include "kernels/cross_entropy.h"

#include "kernels/portable/launch.h"
#include "kernels/portable/long_rows.h"

namespace weft::kernels {
namespace {

using namespace portable;

constexpr int block_lanes = 512;
constexpr int head_slots = slots_on_gpu(16);

struct Summary {
  float largest = -FLT_MAX;
  float sum = 0;
  float label_logit = 0;

  /// Raises the running maximum to `logit` and rescales the sum to match, as in online softmax.
  template <class T>
  WEFT_INLINE void raise(float logit) {
    const float raised = larger(largest, logit);
    sum *= exponential<T>(largest - raised);
    largest = raised;
  }
};

/// Selects what the kernel computes. `holders` is the number of vocabulary shards in `summaries`,
/// and any of the pointers may be null.
struct Job {
  float* summary = nullptr;
  const float* summaries = nullptr;
  int holders = 0;
  float* losses = nullptr;
  float gradient_scale = 0;
  float z_coefficient = 0;
  float* z_terms = nullptr;

  int passes() const { return (holders == 0 ? 1 : 0) + (gradient_scale != 0 ? 1 : 0); }
};

template <class T, int W, int Slots>
struct Score {
  static constexpr int strip_slots = Slots > 0 ? 4 : 0;
  using Head = HeldRow<T, W, Slots>;

  Matrix<T> logits;
  const int32_t* labels;
  int64_t first_class;
  // A row has four consecutive ranges, which end at these columns: the packs held in registers, the
  // remaining whole packs, the leftover classes, and the padding.
  int head_end;
  int packs_end;
  int classes;
  int cols;
  Job job;
  bool reads_ahead;

  template <int N, int S>
  WEFT_INLINE static void absorb(const Team& team, const HeldRow<T, N, S>& part, int size,
                                 Summary& summary) {
    summary.raise<T>(largest_of(team, part, size));
    Fold<N> sum;
    team.each_pack<N, S>(size, [&](int slot, int col) {
      const Floats<N> pack = part.get(slot, col);
      sum.add([&](int i) { return exponential<T>(pack[i] - summary.largest); });
    });
    summary.sum += sum.sum();
  }

  /// Calls `body(strip, first, size)` for the packs after the head, in strips small enough to stay
  /// in registers on a GPU, or in the L1 cache on a CPU.
  template <Reuse reuse, class Body>
  WEFT_INLINE void each_strip(const Team& team, const T* row, const Body& body) const {
    const int step = (Slots > 0 ? strip_slots : 128) * team.lanes * W;
    WEFT_ROLLED
    for (int first = head_end; first < packs_end; first += step) {
      const int size = packs_end - first < step ? packs_end - first : step;
      // The strip is initialised because an undefined one would occupy its registers throughout.
      HeldRow<T, W, strip_slots> strip{};
      strip.template fetch<reuse>(team, row + first, size);
      body(strip, first, size);
    }
  }

  /// Prefetches the columns that lie one head's length after [first, first + size), continuing into
  /// the next row, so that memory stays busy while the team computes.
  WEFT_INLINE void read_ahead(const Team& team, const T* row, const T* next, int first,
                              int size) const {
    if (Slots == 0 || !reads_ahead || team.lane != team.lanes - 1) return;
    const int begin = head_end + first;
    const int left = packs_end - begin;
    const int here = left < 0 ? 0 : (left < size ? left : size);
    prefetch(row + begin, here);
    if (next != nullptr) prefetch(next + (begin + here - packs_end), size - here);
  }

  WEFT_INLINE Summary summarize(const Team& team, const T* row, const T* next, const Head& head,
                                int label) const {
    // This load is unconditional because inside a branch the thread would stall on it immediately.
    const T label_logit = row[label < 0 ? 0 : label];
    Summary summary;
    if (Slots > 0) absorb(team, head, head_end, summary);
    each_strip<Reuse::likely>(team, row, [&](const auto& strip, int first, int size) {
      read_ahead(team, row, next, first, size);
      absorb(team, strip, size, summary);
    });
    if (packs_end < classes) {
      HeldRow<T, 1, slots_on_gpu(1)> tail{};
      tail.fetch(team, row + packs_end, classes - packs_end);
      absorb(team, tail, classes - packs_end, summary);
    }
    summary.raise<T>(team.max(summary.largest));
    summary.sum = team.sum(summary.sum);
    summary.label_logit = label < 0 ? 0 : to_float(label_logit);
    return summary;
  }

  WEFT_INLINE Summary merge_summaries(int64_t row, int64_t rows) const {
    Summary summary;
    WEFT_ROLLED
    for (int holder = 0; holder < job.holders; ++holder) {
      const float* part = job.summaries + (holder * rows + row) * logit_summary_size;
      summary.raise<float>(part[0]);
      summary.sum += part[1] * exponential(part[0] - summary.largest);
      summary.label_logit += part[2];
    }
    return summary;
  }

  /// Writes the scaled probabilities, and refills each register slot of `head` from the row `next`
  /// as soon as the slot is free.
  WEFT_INLINE void write_probabilities(const Team& team, T* row, Head& head, const T* next,
                                       float largest, float scale) const {
    const auto write = [&]<int N>(T* to, const Floats<N>& pack) {
      if (scale == 0) return store<Reuse::none>(to, repeated<N>(0));
      store<Reuse::none>(
          to, generate<N>([&](int i) { return exponential<T>(pack[i] - largest) * scale; }));
    };
    each_strip<Reuse::none>(team, row, [&](const auto& strip, int first, int size) {
      if (job.holders > 0) read_ahead(team, row, next, first, size);
      team.each_pack<W, strip_slots>(
          size, [&](int slot, int col) { write(row + first + col, strip.get(slot, col)); });
    });
    WEFT_ROLLED
    for (int col = packs_end + team.lane; col < cols; col += team.lanes) {
      col < classes ? write(row + col, load<1>(row + col)) : store(row + col, repeated<1>(0));
    }
    team.each_pack<W, Slots>(head_end, [&](int slot, int col) {
      write(row + col, head.get(slot, col));
      if (next != nullptr) {
        head.packs[slot] = Packed<T, W>::template read<Reuse::none>(next + col);
      }
    });
  }

  /// Returns the lane that writes column `col`.
  WEFT_INLINE int lane_of(const Team& team, int col) const {
    return (col < packs_end ? col / W : col - packs_end) % team.lanes;
  }

  WEFT_INLINE void report(int64_t row, bool labelled, const Summary& summary) const {
    if (job.summary != nullptr) {
      float* out = job.summary + row * logit_summary_size;
      out[0] = summary.largest;
      out[1] = summary.sum;
      out[2] = summary.label_logit;
    } else {
      job.losses[row] = labelled ? summary.largest - summary.label_logit + logf(summary.sum) : 0;
      if (job.z_terms == nullptr) return;
      const float log_sum = summary.largest + logf(summary.sum);
      job.z_terms[row] = labelled ? log_sum * log_sum : 0;
    }
  }

  /// The z-loss's gradient is a multiple of the probabilities. Returns 1 plus that multiple.
  WEFT_INLINE float z_factor(const Summary& summary) const {
    if (job.z_coefficient == 0) return 1;
    return 1 + 2 * job.z_coefficient * (summary.largest + logf(summary.sum));
  }

  /// Each team is a whole thread block, so it can return as soon as it runs out of rows.
  WEFT_INLINE void operator()(Team team) const {
    if (Slots > 0) team.assume_lanes(block_lanes);
    int64_t row = team.row(0);
    if (row < 0) return;
    Head head;
    head.template fetch<Reuse::none>(team, logits.at(row, 0), head_end);
    int32_t label = labels[row];
    for (int64_t turn = 1; row >= 0; ++turn) {
      T* values = logits.at(row, 0);
      const int64_t next_row = team.row(turn);
      const T* next = next_row < 0 ? nullptr : logits.at(next_row, 0);
      const int32_t next_label = next_row < 0 ? -1 : labels[next_row];
      const bool here = label >= first_class && label < first_class + classes;
      const int label_col = here ? static_cast<int>(label - first_class) : -1;

      read_ahead(team, values, next, 0, head_end);
      const Summary summary = job.holders > 0 ? merge_summaries(row, team.rows)
                                              : summarize(team, values, next, head, label_col);
      if (job.gradient_scale != 0) {
        const float scale = label < 0 ? 0 : job.gradient_scale * z_factor(summary) / summary.sum;
        write_probabilities(team, values, head, next, summary.largest, scale);
        if (here && team.lane == lane_of(team, label_col)) {
          const float probability =
              exponential(summary.label_logit - summary.largest) / summary.sum;
          values[label_col] =
              round_to<T>((probability * z_factor(summary) - 1) * job.gradient_scale);
        }
      } else if (next != nullptr && job.holders == 0) {
        head.template fetch<Reuse::none>(team, next, head_end);
      }
      if (team.lane == 0) report(row, label >= 0, summary);
      row = next_row;
      label = next_label;
    }
  }
};

template <class T, int W, int Slots>
void launch_score(Stream& stream, const char* label, const Logits& logits, const Job& job) {
  const Tensor& values = logits.values;
  const int packs_end = narrow(logits.classes / W * W);
  const int head_end = std::min(packs_end, Slots * block_lanes * W);
  const int lanes =
      Slots > 0 ? block_lanes : std::max(2 * warp_size, lanes_for(packs_end / W, 4, block_lanes));
  const int64_t teams =
      Slots > 0 ? std::min(values.rows, resident_teams(stream, lanes, block_lanes)) : values.rows;
  // Prefetching is off when strips are read twice, because they then need the whole cache.
  const bool reads_ahead = job.passes() == 1 || (job.passes() == 2 && head_end == packs_end);
  for_each_team<block_lanes>(
      stream, label, {values.rows, values.cols, teams, lanes},
      Score<T, W, Slots>{values, logits.labels.as<int32_t>(), logits.first_class, head_end,
                         packs_end, narrow(logits.classes), narrow(values.cols), job, reads_ahead});
}

void score(Stream& stream, const char* label, const Logits& logits, const Job& job) {
  const Tensor& values = logits.values;
  expect(logits.classes >= 0 && logits.classes <= values.cols && values.cols > 0 && logits.labels &&
             absent_or_vector(logits.labels, DType::i32, values.rows),
         "a column for each class and an i32 label for each row");
  const bool writes = job.gradient_scale != 0;
  const Tensor read = values.col_range(0, job.passes() > 0 ? logits.classes : 0);
  const Launch launch(stream, label,
                      {bytes_of({read, writes ? values : Tensor{}, logits.labels}),
                       read.size() * 4 * job.passes()});
  if (launch.dry()) return;
  with_float_type(values.dtype, [&]<class T>(T) {
    constexpr int width = wide<T>;
    if (!aligned<width>({values})) return launch_score<T, 1, 0>(stream, label, logits, job);
    const bool short_rows = logits.classes < 4 * block_lanes * width;
    if (short_rows) return launch_score<T, width, 0>(stream, label, logits, job);
    launch_score<T, width, head_slots>(stream, label, logits, job);
  });
}

}  // namespace

void summarize_logits(Stream& stream, const Logits& logits, const Tensor& summary) {
  const int64_t rows = logits.values.rows;
  if (rows == 0) return;
  expect(summary && absent_or_vector(summary, DType::fp32, rows * logit_summary_size),
         "an fp32 summary for each row");
  score(stream, "summarize_logits", logits, {.summary = summary.as<float>()});
}

void cross_entropy(Stream& stream, const Logits& logits, const CrossEntropy& result) {
  const int64_t rows = logits.values.rows;
  if (rows == 0) return;
  const int64_t holders = result.summaries.size() / (rows * logit_summary_size);
  expect(absent_or_vector(result.summaries, DType::fp32, holders * rows * logit_summary_size) &&
             result.losses && absent_or_vector(result.losses, DType::fp32, rows) &&
             absent_or_vector(result.z_terms, DType::fp32, rows),
         "whole fp32 summaries and an fp32 loss for each row");
  score(stream, "cross_entropy", logits,
        {.summaries = result.summaries.as<float>(),
         .holders = narrow(holders),
         .losses = result.losses.as<float>(),
         .gradient_scale = result.gradient_scale,
         .z_coefficient = result.z_coefficient,
         .z_terms = result.z_terms.as<float>()});
}

}  // namespace weft::kernels
