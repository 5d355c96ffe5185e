#include "kernels/routing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "tests/kernels/support.h"

using namespace weft;
using namespace weft::testing;

namespace {

struct Size {
  int64_t rows;
  int64_t experts;
  int64_t top_k;
};

bool is_padding(int64_t row) { return row % 7 == 5; }

HostMatrix tokens_of(int64_t rows) {
  return matrix_of(1, rows, [](int64_t, int64_t row) { return is_padding(row) ? -1 : 0; });
}

/// Returns logits that are quantised so that ties occur. Padding rows hold NaN.
HostMatrix logits_of(Size size) {
  const HostMatrix fine = random_matrix(DType::fp32, size.rows, size.experts, 1, 12);
  return matrix_of(size.rows, size.experts, [&](int64_t row, int64_t expert) {
    return is_padding(row) ? NAN : std::round(fine(row, expert)) / 4;
  });
}

HostMatrix choices_of(const HostMatrix& logits, int64_t top_k) {
  HostMatrix choices(logits.rows, top_k, -1);
  for (int64_t row = 0; row < logits.rows; ++row) {
    if (is_padding(row)) continue;
    std::vector<int> order(logits.cols);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return logits(row, a) > logits(row, b); });
    std::copy_n(order.begin(), top_k, &choices(row, 0));
  }
  return choices;
}

int64_t whole(double value) { return static_cast<int64_t>(value); }

double total_of(const HostMatrix& logits, int64_t row) {
  double total = 0;
  for (int64_t expert = 0; expert < logits.cols; ++expert) total += std::exp(logits(row, expert));
  return total;
}

HostMatrix gates_of(const HostMatrix& logits, const HostMatrix& choices, bool renormalise) {
  return matrix_of(choices.rows, choices.cols, [&](int64_t row, int64_t k) {
    if (is_padding(row)) return 0.0;
    const auto weight = [&](int64_t i) { return std::exp(logits(row, whole(choices(row, i)))); };
    double chosen = 0;
    for (int64_t i = 0; i < choices.cols; ++i) chosen += weight(i);
    return weight(k) / (renormalise ? chosen : total_of(logits, row));
  });
}

HostMatrix counts_of(const HostMatrix& choices, const EvenRows& rows, HostMatrix counts) {
  for (int64_t i = 0; i < choices.rows * choices.cols; ++i) {
    const int64_t sample = (rows.first_row + i / choices.cols) / rows.sample_rows;
    if (choices.values[i] >= 0) ++counts(counts.rows == 1 ? 0 : sample, whole(choices.values[i]));
  }
  return counts;
}

struct Sorting {
  HostMatrix slots;
  HostMatrix offsets;
};

Sorting sorting_of(const HostMatrix& choices, int64_t experts) {
  Sorting sorting{{choices.rows, choices.cols, -1}, {1, experts + 1}};
  double next = 0;
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (size_t i = 0; i < choices.values.size(); ++i) {
      if (whole(choices.values[i]) == expert) sorting.slots.values[i] = next++;
    }
    sorting.offsets(0, expert + 1) = next;
  }
  return sorting;
}

/// The reference load-balancing loss, for rows that may be only some of their samples' tokens.
double balance_of(const HostMatrix& logits, const HostMatrix& counts, const EvenRows& rows,
                  double top_k) {
  double loss = 0;
  for (int64_t row = 0; row < logits.rows; ++row) {
    if (is_padding(row)) continue;
    const auto own =
        counts.values.begin() + (rows.first_row + row) / rows.sample_rows * counts.cols;
    const double tokens = std::accumulate(own, own + counts.cols, 0.0) / top_k;
    const double total = total_of(logits, row);
    for (int64_t expert = 0; expert < logits.cols; ++expert) {
      const double f = own[expert] * static_cast<double>(logits.cols) / (top_k * tokens);
      loss += f * std::exp(logits(row, expert)) / total / tokens;
    }
  }
  return loss;
}

double z_of(const HostMatrix& logits) {
  double loss = 0;
  for (int64_t row = 0; row < logits.rows; ++row) {
    if (!is_padding(row)) loss += std::pow(std::log(total_of(logits, row)), 2);
  }
  return loss;
}

/// Returns `parts` stacked matrices with random values in the used slots and NaN in the others.
HostMatrix slot_rows(DType dtype, const Sorting& sorting, int64_t cols, int64_t parts = 1) {
  const int64_t slots = sorting.slots.rows * sorting.slots.cols;
  const HostMatrix values = random_matrix(dtype, parts * slots, cols, 2);
  return matrix_of(values.rows, cols, [&](int64_t row, int64_t col) {
    return row % slots < whole(sorting.offsets.values.back()) ? values(row, col) : NAN;
  });
}

}  // namespace

TEST_CASE("Rows choose their best experts, and of equal ones the first", "[experts]") {
  for (const Size size : {Size{1, 1, 1}, {37, 4, 4}, {131, 64, 6}, {20, 301, 35}, {0, 4, 2}}) {
    for (const bool renormalise : {false, true}) {
      CAPTURE(size.rows, size.experts, size.top_k, renormalise);
      const HostMatrix logits = logits_of(size);
      const HostMatrix expected = choices_of(logits, size.top_k);
      const DeviceMatrix device_logits(DType::fp32, logits, Spacing::misaligned);
      const DeviceMatrix choices(DType::i32, HostMatrix(size.rows, size.top_k, -2));
      const DeviceMatrix gates(DType::fp32, size.rows, size.top_k);
      kernels::choose_experts(stream(), {device_logits, renormalise},
                              DeviceMatrix(DType::i32, tokens_of(size.rows)), choices, gates);
      CHECK(choices.download() == expected);
      CHECK(worst_error(gates.download(), gates_of(logits, expected, renormalise), 1e-9) < 2e-6);

      const HostMatrix other = random_matrix(DType::fp32, size.rows, size.experts, 3, 4);
      kernels::weigh_choices(stream(), {DeviceMatrix(DType::fp32, other), renormalise}, choices,
                             gates);
      CHECK(worst_error(gates.download(), gates_of(other, expected, renormalise), 1e-9) < 2e-6);
    }
  }
}

TEST_CASE("Ties hold between the two zeros, and between logits that are not finite", "[experts]") {
  HostMatrix logits(4, 3, NAN);
  std::copy_n(std::array{-0.0, 0.0, 0.0}.begin(), 3, &logits(3, 0));
  std::fill_n(&logits(1, 0), 3, -HUGE_VAL);
  std::fill_n(&logits(2, 0), 3, HUGE_VAL);
  const DeviceMatrix choices(DType::i32, 4, 2);
  const DeviceMatrix gates(DType::fp32, 4, 2);
  kernels::choose_experts(stream(), {DeviceMatrix(DType::fp32, logits)}, {}, choices, gates);
  CHECK(choices.download().values == std::vector<double>{0, 1, 0, 1, 0, 1, 0, 1});
  CHECK(worst_error(download(gates.row_range(0, 3)), HostMatrix(3, 2, NAN)) == 0);
}

TEST_CASE("Choices are counted by sample and sorted stably", "[experts]") {
  for (const Size size : {Size{0, 3, 1}, {1, 5, 1}, {50, 1, 1}, {333, 70, 3}, {23001, 9, 3}}) {
    CAPTURE(size.rows, size.experts, size.top_k);
    const HostMatrix choices = choices_of(logits_of(size), size.top_k);
    const DeviceMatrix device_choices(DType::i32, choices);
    const DeviceMatrix slots(DType::i32, HostMatrix(size.rows, size.top_k, -2));
    const DeviceMatrix offsets(DType::i32, 1, size.experts + 1);
    kernels::sort_by_expert(stream(), device_choices, slots, offsets);
    const Sorting expected = sorting_of(choices, size.experts);
    CHECK(slots.download() == expected.slots);
    CHECK(offsets.download() == expected.offsets);

    const int64_t length = size.rows / 3 + 1;
    const EvenRows rows{.first_sample = 9, .sample_rows = length, .first_row = length * 3 / 2};
    for (const int64_t samples : {1, 6}) {
      const HostMatrix before(samples, size.experts, 2);
      const DeviceMatrix counts(DType::i32, before, Spacing::strided);
      kernels::add_choice_counts(stream(), device_choices,
                                 DeviceTokenRows(rows, size.rows, samples), counts);
      CHECK(counts.download() == counts_of(choices, rows, before));
    }
  }
}

TEST_CASE("The router's gradient is the slope of its gates and losses", "[experts]") {
  for (const Size size : {Size{13, 4, 1}, {9, 37, 5}}) {
    for (const bool renormalise : {false, true}) {
      CAPTURE(size.experts, renormalise);
      const HostMatrix logits = logits_of(size);
      const HostMatrix choices = choices_of(logits, size.top_k);
      const HostMatrix d_gates = random_matrix(DType::fp32, size.rows, size.top_k, 4);
      const EvenRows rows{.sample_rows = 6, .first_row = 4};
      const HostMatrix counts = counts_of(choices, rows, HostMatrix(3, size.experts, 1));
      const auto top_k = static_cast<double>(size.top_k);
      const auto loss = [&](int64_t row, int64_t expert, double shift) {
        HostMatrix moved = logits;
        moved(row, expert) += shift;
        const std::vector<double> gates = gates_of(moved, choices, renormalise).values;
        return std::inner_product(gates.begin(), gates.end(), d_gates.values.begin(), 0.0) +
               3 * balance_of(moved, counts, rows, top_k) + 0.125 * z_of(moved);
      };
      const HostMatrix slopes = matrix_of(size.rows, size.experts, [&](int64_t row, int64_t e) {
        return (loss(row, e, 1e-5) - loss(row, e, -1e-5)) / 2e-5;
      });

      for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
        const DeviceMatrix device_counts(DType::i32, counts);
        const DeviceMatrix balance(DType::fp64, HostMatrix(1, 1, 1));
        const DeviceMatrix d_logits(dtype, size.rows, size.experts, Spacing::misaligned);
        kernels::router_backward(
            stream(), {DeviceMatrix(DType::fp32, logits), renormalise},
            DeviceMatrix(DType::i32, choices), DeviceMatrix(DType::fp32, d_gates),
            {device_counts, DeviceTokenRows(rows, size.rows), 3, 0.125F, balance}, d_logits);
        CHECK(worst_error(d_logits.download(), slopes, 0.5) < tolerance(dtype));
        CHECK(worst_error(balance.download(), {1, 1, 1 + balance_of(logits, counts, rows, top_k)}) <
              1e-6);
      }
    }
  }
}

TEST_CASE("Rows go to their slots and come back weighted", "[experts]") {
  for_each_layout(
      {{1, 1}, {13, 37}, {22, 64}, {7, 2064}}, [](DType dtype, Spacing spacing, Shape shape) {
        const int64_t top_k = shape.cols == 64 ? 6 : 2;
        const int64_t parts = shape.rows % 2 + 1;
        const int64_t slot_count = shape.rows * top_k;
        const Sorting sorting = sorting_of(choices_of(logits_of({shape.rows, 8, top_k}), top_k), 8);
        const HostMatrix x = random_matrix(dtype, shape.rows, shape.cols, 5);
        const HostMatrix gates = random_matrix(DType::fp32, shape.rows, top_k, 6);
        const HostMatrix results = slot_rows(dtype, sorting, shape.cols, parts);

        HostMatrix permuted(slot_count, shape.cols, NAN);
        HostMatrix d_sorted = permuted;
        HostMatrix weighted = x;
        HostMatrix plain(shape.rows, shape.cols);
        HostMatrix d_gates(shape.rows, top_k);
        for (int64_t i = 0; i < slot_count; ++i) {
          const int64_t row = i / top_k;
          const int64_t slot = whole(sorting.slots.values[i]);
          for (int64_t col = 0; slot >= 0 && col < shape.cols; ++col) {
            const double result =
                results(slot, col) + (parts > 1 ? results(slot_count + slot, col) : 0);
            permuted(slot, col) = x(row, col);
            d_sorted(slot, col) = gates.values[i] * x(row, col);
            weighted(row, col) += gates.values[i] * result;
            plain(row, col) += result;
            d_gates.values[i] += x(row, col) * result;
          }
        }

        const DeviceMatrix slots(DType::i32, sorting.slots);
        const DeviceMatrix device_x(dtype, x, spacing);
        const DeviceMatrix device_gates(DType::fp32, gates);
        const DeviceMatrix device_results(dtype, results, spacing);
        const DeviceMatrix sorted(dtype, slot_count, shape.cols, spacing);
        kernels::permute(stream(), slots, device_x, sorted);
        CHECK(worst_error(sorted.download(), permuted) == 0);

        const DeviceMatrix out(dtype, x, spacing);
        const kernels::ExpertResults gated{slots, device_gates, device_results, parts};
        kernels::combine(stream(), gated, out, out);
        CHECK(worst_error(out.download(), weighted) < tolerance(dtype));
        kernels::combine(stream(), {slots, {}, device_results, parts}, {}, out);
        CHECK(worst_error(out.download(), plain) < tolerance(dtype));

        const DeviceMatrix device_d_gates(DType::fp32, shape.rows, top_k);
        const Tensor first_part = device_results.row_range(0, slot_count);
        kernels::combine_backward(stream(), gated, device_x, first_part, device_d_gates);
        CHECK(worst_error(download(first_part), d_sorted) < tolerance(dtype));
        CHECK(worst_error(device_d_gates.download(), d_gates, std::sqrt(shape.cols)) < 2e-6);
      });
}

TEST_CASE("Each expert has its own bias and column sums", "[experts]") {
  for_each_layout({{2, 1}, {6, 37}, {450, 48}}, [](DType dtype, Spacing spacing, Shape shape) {
    constexpr int64_t experts = 5;
    const Sorting sorting = sorting_of(choices_of(logits_of({shape.rows, experts, 1}), 1), experts);
    const HostMatrix x = slot_rows(dtype, sorting, shape.cols);
    const DType bias_type = shape.cols == 37 ? DType::fp32 : dtype;
    const HostMatrix bias = random_matrix(bias_type, experts, shape.cols, 7);
    HostMatrix biased = x;
    HostMatrix sums = bias;
    for (int64_t e = 0; e < experts; ++e) {
      for (int64_t i = whole(sorting.offsets(0, e)) * shape.cols;
           i < whole(sorting.offsets(0, e + 1)) * shape.cols; ++i) {
        biased.values[i] += bias(e, i % shape.cols);
        sums(e, i % shape.cols) += x.values[i];
      }
    }

    const DeviceMatrix offsets(DType::i32, sorting.offsets);
    const DeviceMatrix sorted(dtype, x, spacing);
    const DeviceMatrix device_sums(DType::fp32, bias, spacing);
    kernels::add_expert_column_sums(stream(), offsets, sorted, device_sums);
    CHECK(worst_error(device_sums.download(), sums, std::sqrt(shape.rows)) < 2e-6);
    kernels::add_expert_bias(stream(), offsets, DeviceMatrix(bias_type, bias, spacing), sorted);
    CHECK(worst_error(sorted.download(), biased) < tolerance(dtype));
  });
}
