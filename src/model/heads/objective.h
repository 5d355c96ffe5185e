#pragma once

#include "model/context.h"

namespace weft {

/// What a language model's head does with the log-probabilities of a micro-batch's labels. This
/// base class is plain cross-entropy, in which every labelled row weighs the same.
class Objective {
 public:
  virtual ~Objective() = default;

  /// Whether a row's weight depends on the log-probabilities. The head then computes the logits
  /// twice, first for the losses and then for the gradient, because it never holds all of them.
  virtual bool weighs_rows() const { return false; }

  /// Adds the loss and any other metrics to `batch.sums`. All tensor ranks see the same rows, so
  /// each counts only its own.
  ///
  ///   losses   fp32 [1, all_rows]  Minus the log-probability of each row's label, or 0 if none.
  ///   weights  fp32 [1, all_rows]  Receives the derivative of the summed loss by each of `losses`.
  ///                                It is given only in training, and only if weighs_rows().
  virtual void apply(const ModelContext& context, const MicroBatch& batch, const Tensor& losses,
                     const Tensor& /*weights*/) const {
    const RowLayout& rows = context.rows;
    kernels::add_sum(context.compute, losses.col_range(rows.first_own_row, rows.own_rows),
                     batch.sum("loss"));
  }
};

}  // namespace weft
