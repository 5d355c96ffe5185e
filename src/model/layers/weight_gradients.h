#pragma once

#include <functional>
#include <vector>

#include "model/layers/operand.h"

namespace weft {

/// Every GEMM that accumulates a weight gradient goes through this class. The GEMM runs at once,
/// unless it is deferred, or dropped because the weight is frozen.
class WeightGradients {
 public:
  explicit WeightGradients(Stream& compute) : compute_(compute) {}

  /// Adds the transpose of `d_out` times `x` to the gradient, in fp32. If the rows are sorted by
  /// expert, each expert's rows add to its own matrix.
  void add(const Parameter& weight, Operand x, Operand d_out);

  /// From now on, the GEMMs of the weights that `filter` accepts wait for `run_deferred`. They keep
  /// the memory that their operands own, and copy any that the operands only borrow.
  void defer(std::function<bool(const Parameter&)> filter) { defers_ = std::move(filter); }
  /// Runs the waiting GEMMs in their original order, so deferring does not change any bit of a
  /// gradient. The ChunkStore must not have started to reduce those gradients.
  void run_deferred();

 private:
  struct Product {
    const Parameter* weight = nullptr;
    Operand x;
    Operand d_out;
    Operand offsets;
  };

  void run(const Product& product) const;

  Stream& compute_;
  std::function<bool(const Parameter&)> defers_;
  std::vector<Product> deferred_;
};

}  // namespace weft
