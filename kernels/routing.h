// Routing rows to experts and back. A row chooses K experts, and each choice gets a slot: a row of
// a matrix that is sorted by expert. Results repeat bit for bit, and nothing waits for the device.
//
//   choices  i32 [rows, K]         The experts, best first. -1 throughout a padding row.
//   gates    fp32 [rows, K]        Their weights. 0 in a padding row.
//   slots    i32 [rows, K]         Each choice's slot, or -1.
//   offsets  i32 [1, experts + 1]  Expert e has the slots [offsets[e], offsets[e + 1]).
//
// These four are contiguous. Padding leaves the slots past the last offset unused: nothing here or
// in grouped_gemm.h reads or writes them, so they may hold anything.
#pragma once

#include "kernels/random.h"

namespace weft::kernels {

struct Router {
  Tensor logits;  ///< fp32 [rows, experts].
  /// Gates are the chosen experts' softmax probabilities; with this, divided by their sum.
  bool renormalise = false;
};

/// Takes the K largest logits, of equal ones the lower index. `tokens` is optional: one i32 for
/// each row, negative for padding. Whatever the logits hold, the choices are valid.
void choose_experts(Stream& stream, const Router& router, const Tensor& tokens,
                    const Tensor& choices, const Tensor& gates);

/// The gates of choices that were made before.
void weigh_choices(Stream& stream, const Router& router, const Tensor& choices,
                   const Tensor& gates);

/// counts[sample, expert] += the choices of that expert in that sample. `counts` is i32, and its
/// first row is `rows.first_sample`. Counts of one row pool all samples.
void add_choice_counts(Stream& stream, const Tensor& choices, const TokenRows& rows,
                       const Tensor& counts);

/// A stable sort: an expert's slots are in the order of their rows.
void sort_by_expert(Stream& stream, const Tensor& choices, const Tensor& slots,
                    const Tensor& offsets);

/// sorted[slots[r, k]] = x[r]. No slot may be named twice.
void permute(Stream& stream, const Tensor& slots, const Tensor& x, const Tensor& sorted);

/// The experts' results, and how rows weigh them.
struct ExpertResults {
  Tensor slots;
  Tensor gates;  ///< Optional in `combine`, which without them is permute's backward pass.
  /// `parts` matrices of equal height, one after another, whose sum is each slot's result.
  Tensor sorted;
  int64_t parts = 1;
};

/// out[r] = addend[r] + the sum over k of gates[r, k] * sorted[slots[r, k]]. The addend is optional
/// and may be `out`.
void combine(Stream& stream, const ExpertResults& results, const Tensor& addend, const Tensor& out);

/// Writes the gradients of the gates and of one part, which all parts share. `d_sorted` may be the
/// first part of `results.sorted`.
void combine_backward(Stream& stream, const ExpertResults& results, const Tensor& d_out,
                      const Tensor& d_sorted, const Tensor& d_gates);

/// With p a row's softmax, and T its sample's tokens (the sum of its counts, over K), a row that is
/// not padding has a balance term, E / (K T^2) * the sum over e of counts[sample, e] * p[e], and a
/// z term, logsumexp(logits)^2. A sample's balance terms add up to its sum of f[e] P[e].
struct RouterLosses {
  /// From add_choice_counts, summed over the ranks that share the samples. None: no balance term.
  Tensor counts;
  TokenRows rows;
  /// What multiplies each term in the loss whose gradient is taken.
  float balance_scale = 0;
  float z_scale = 0;
  /// Optional, one fp64. The balance terms are added without their scale.
  Tensor balance_sum;
};

/// `d_logits` is of any float type, and 0 in padding rows.
void router_backward(Stream& stream, const Router& router, const Tensor& choices,
                     const Tensor& d_gates, const RouterLosses& losses, const Tensor& d_logits);

/// Adds to each slot its expert's row of `bias`, which has the type of `sorted` or is fp32.
void add_expert_bias(Stream& stream, const Tensor& offsets, const Tensor& bias,
                     const Tensor& sorted);

/// sums[e] += the sum of expert e's slots; `sums` is fp32 [experts, sorted.cols].
void add_expert_column_sums(Stream& stream, const Tensor& offsets, const Tensor& sorted,
                            const Tensor& sums);

}  // namespace weft::kernels
