// The MoE router's top-k choices and gates, and their backward pass. One team handles each row.
#include "kernels/elementwise.h"
#include "kernels/portable/launch.h"
#include "kernels/portable/routing_shapes.h"
#include "kernels/routing.h"

namespace weft::kernels {
namespace {

using namespace portable;

constexpr int most_lanes = 128;

struct Softmax {
  float peak;
  float total;

  WEFT_INLINE float operator()(float logit) const { return exponential(logit - peak) / total; }
};

/// Computes the maximum and the denominator of a softmax over `logit(i)` for i in [0, count).
template <class Logit>
WEFT_INLINE Softmax softmax_of(const Team& team, int count, const Logit& logit) {
  float peak = -FLT_MAX;
  team.each_pack<1>(count, [&](int, int i) { peak = larger(peak, logit(i)); });
  peak = team.max(peak);
  float total = 0;
  team.each_pack<1>(count, [&](int, int i) { total += exponential(logit(i) - peak); });
  return {peak, team.sum(total)};
}

/// One team's row. `experts` and `top_k` are 0 if the row is padding or does not exist, so that
/// loops over them do nothing.
struct RoutedRow {
  int64_t index;
  const float* logits;
  const int32_t* choices;
  int experts;
  int top_k;

  WEFT_INLINE Softmax over_all(const Team& team) const {
    return softmax_of(team, experts, [&](int expert) { return logits[expert]; });
  }

  WEFT_INLINE Softmax over_chosen(const Team& team) const {
    return softmax_of(team, top_k, [&](int k) { return logits[choices[k]]; });
  }
};

struct RoutedRows {
  Matrix<float> logits;
  int32_t* choices;
  int experts;
  int top_k;
  bool renormalise;

  RoutedRows(const Router& router, const Tensor& chosen)
      : logits(router.logits),
        choices(chosen.as<int32_t>()),
        experts(narrow(router.logits.cols)),
        top_k(narrow(chosen.cols)),
        renormalise(router.renormalise) {
    expect(router.logits.dtype == DType::fp32 && indexes_rows(chosen, router.logits.rows) &&
               top_k <= experts,
           "fp32 logits, and for each row no more choices than experts");
  }

  WEFT_INLINE RoutedRow of(const Team& team) const {
    const int64_t row = team.row(0);
    if (row < 0 || choices[row * top_k] < 0) return {row, nullptr, nullptr, 0, 0};
    return {row, logits.at(row, 0), choices + row * top_k, experts, top_k};
  }
};

/// Returns a sort key that is larger for a larger logit and, among equal logits, for the lower
/// expert index. The order is total, even with NaNs.
WEFT_INLINE uint64_t merit_of(float logit, int expert) {
  const uint32_t bits = logit == 0 ? 0 : bits_of(logit);
  const uint32_t ordered = bits >> 31 != 0 ? ~bits : bits | 0x80000000;
  return uint64_t{ordered} << 32 | static_cast<uint32_t>(INT32_MAX - expert);
}

struct Choose {
  RoutedRows rows;
  const int32_t* tokens;

  WEFT_INLINE void operator()(const Team& team) const {
    const int64_t row = team.row(0);
    const bool routed = row >= 0 && (tokens == nullptr || tokens[row] >= 0);
    const auto better = [](uint64_t a, uint64_t b) { return a > b ? a : b; };
    uint64_t previous = ~uint64_t{0};
    for (int k = 0; k < rows.top_k; ++k) {
      uint64_t best = 0;
      team.each_pack<1>(routed ? rows.experts : 0, [&](int, int expert) {
        const uint64_t merit = merit_of(*rows.logits.at(row, expert), expert);
        best = better(best, merit < previous ? merit : 0);
      });
      previous = team.reduce(best, uint64_t{0}, better);
      if (row < 0 || team.lane > 0) continue;
      rows.choices[row * rows.top_k + k] = routed ? INT32_MAX - static_cast<int32_t>(previous) : -1;
    }
  }
};

struct Weigh {
  RoutedRows rows;
  float* gates;

  WEFT_INLINE void operator()(const Team& team) const {
    const RoutedRow row = rows.of(team);
    const Softmax gate = rows.renormalise ? row.over_chosen(team) : row.over_all(team);
    team.each_pack<1>(row.index < 0 ? 0 : rows.top_k, [&](int, int k) {
      gates[row.index * rows.top_k + k] = row.top_k > 0 ? gate(row.logits[row.choices[k]]) : 0;
    });
  }
};

/// A row's load-balancing term is the sum over experts of weight(expert) * probability(expert).
struct BalanceWeights {
  const int32_t* counts = nullptr;
  float per_count = 0;

  WEFT_INLINE float operator()(int expert) const {
    return counts == nullptr ? 0 : per_count * static_cast<float>(counts[expert]);
  }
};

template <class T>
struct RouterBackward {
  RoutedRows rows;
  const float* d_gates;
  Matrix<int32_t> counts;  ///< The stride is 0 if all samples share one row of counts.
  const int32_t* samples;
  float balance_scale;
  float z_scale;
  float* balance_terms;
  Matrix<T> d_logits;

  WEFT_INLINE BalanceWeights balance_weights(const Team& team, const RoutedRow& row) const {
    if (!counts) return {};
    const int32_t* own = counts.at(row.top_k > 0 ? samples[row.index] : 0, 0);
    int64_t choices = 0;
    team.each_pack<1>(row.experts, [&](int, int expert) { choices += own[expert]; });
    const auto total = static_cast<float>(team.sum(choices));
    return {own, static_cast<float>(rows.experts) * static_cast<float>(rows.top_k) / total / total};
  }

  WEFT_INLINE void operator()(const Team& team) const {
    const RoutedRow row = rows.of(team);
    const Softmax probability = row.over_all(team);
    const Softmax gate = rows.renormalise ? row.over_chosen(team) : probability;
    const BalanceWeights weight = balance_weights(team, row);
    const auto d_gate = [&](int k) { return d_gates[row.index * rows.top_k + k]; };

    float mean_d_gate = 0;
    team.each_pack<1>(row.top_k, [&](int, int k) {
      mean_d_gate += gate(row.logits[row.choices[k]]) * d_gate(k);
    });
    mean_d_gate = team.sum(mean_d_gate);
    float balance = 0;
    team.each_pack<1>(row.experts, [&](int, int expert) {
      balance += weight(expert) * probability(row.logits[expert]);
    });
    balance = team.sum(balance);
    if (row.index < 0) return;
    const float log_total = row.top_k > 0 ? probability.peak + logf(probability.total) : 0;

    const auto gradient = [&](int expert) {
      const float p = probability(row.logits[expert]);
      float through_gates = rows.renormalise ? 0 : -p * mean_d_gate;
      for (int k = 0; k < row.top_k; ++k) {
        if (row.choices[k] != expert) continue;
        through_gates = gate(row.logits[expert]) * (d_gate(k) - mean_d_gate);
      }
      return through_gates +
             p * (balance_scale * (weight(expert) - balance) + z_scale * 2 * log_total);
    };
    team.each_pack<1>(rows.experts, [&](int, int expert) {
      *d_logits.at(row.index, expert) = round_to<T>(row.top_k > 0 ? gradient(expert) : 0);
    });
    if (team.lane == 0) balance_terms[row.index] = balance;
  }
};

template <class Kernel>
void for_each_row(Stream& stream, const char* label, const Tensor& logits, const Kernel& kernel) {
  for_each_team<most_lanes>(
      stream, label, {logits.rows, logits.cols, logits.rows, lanes_for(logits.cols, 8, warp_size)},
      kernel);
}

}  // namespace

void choose_experts(Stream& stream, const Router& router, const Tensor& tokens,
                    const Tensor& choices, const Tensor& gates) {
  const RoutedRows rows(router, choices);
  expect(absent_or_vector(tokens, DType::i32, choices.rows), "an i32 token for each row");
  if (choices.rows == 0) return;
  const Launch launch(stream, "choose_experts", {bytes_of({router.logits, choices, gates})});
  if (!launch.dry()) {
    for_each_row(stream, "choose_experts", router.logits, Choose{rows, tokens.as<int32_t>()});
  }
  weigh_choices(stream, router, choices, gates);
}

void weigh_choices(Stream& stream, const Router& router, const Tensor& choices,
                   const Tensor& gates) {
  const RoutedRows rows(router, choices);
  expect(one_for_each(gates, DType::fp32, choices), "an fp32 gate for each choice");
  if (choices.rows == 0) return;
  const Launch launch(stream, "weigh_choices", {bytes_of({router.logits, choices, gates})});
  if (launch.dry()) return;
  for_each_row(stream, "weigh_choices", router.logits, Weigh{rows, gates.as<float>()});
}

void router_backward(Stream& stream, const Router& router, const Tensor& choices,
                     const Tensor& d_gates, const RouterLosses& losses, const Tensor& d_logits) {
  const RoutedRows rows(router, choices);
  Tensor counts = losses.counts;
  expect(one_for_each(d_gates, DType::fp32, choices) && d_logits.rows == choices.rows &&
             d_logits.cols == rows.experts,
         "a gradient for each gate and each logit");
  expect(!counts || (counts.dtype == DType::i32 && counts.cols == rows.experts),
         "an i32 count for each expert");
  expect(!counts || (losses.rows.samples &&
                     absent_or_vector(losses.rows.samples, DType::i32, choices.rows)),
         "an i32 sample for each row");
  if (choices.rows == 0) return;
  if (counts.rows == 1) counts.stride = 0;
  const Buffer terms = stream.allocate(DType::fp32, 1, choices.rows);
  const Launch launch(stream, "router_backward",
                      {bytes_of({router.logits, choices, d_gates, d_logits})});
  if (!launch.dry()) {
    with_float_type(d_logits.dtype, [&]<class T>(T) {
      for_each_row(
          stream, "router_backward", router.logits,
          RouterBackward<T>{rows, d_gates.as<float>(), counts, losses.rows.samples.as<int32_t>(),
                            losses.balance_scale, losses.z_scale, terms.as<float>(), d_logits});
    });
  }
  if (losses.balance_sum) add_sum(stream, terms, losses.balance_sum);
}

}  // namespace weft::kernels
