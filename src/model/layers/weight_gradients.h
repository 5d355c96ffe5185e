#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "model/layers/operand.h"

namespace weft {

/// Every GEMM that accumulates a weight gradient goes through this class. The GEMM runs at once,
/// unless it is made to wait, or dropped because the weight is frozen. A waiting GEMM keeps the
/// memory that its operands own, and copies any that they only borrow. It must run before the
/// ChunkStore starts to reduce its gradient.
class WeightGradients {
 public:
  struct Product {
    const Parameter* weight = nullptr;
    Operand x;
    Operand d_out;
    Operand offsets;
  };
  using Products = std::vector<Product>;

  explicit WeightGradients(Stream& compute) : compute_(compute) {}

  /// Adds the transpose of `d_out` times `x` to the gradient, in fp32. If the rows are sorted by
  /// expert, each expert's rows add to its own matrix.
  void add(const Parameter& weight, Operand x, Operand d_out);

  /// Calls `work`, and appends the GEMMs that it adds to `products` instead of running them. Each
  /// of the three functions below can take those.
  void collect(Products& products, const std::function<void()>& work);
  void run(const Products& products) const;
  /// Runs each GEMM in one kernel with the one that its weight has waiting. If there is none, the
  /// GEMM itself waits if `may_wait`, and otherwise runs alone.
  void run_in_pairs(Products products, bool may_wait);
  /// Queues the GEMMs as one batch, for a time at which the device would otherwise be idle.
  void postpone(Products products);

  bool has_postponed() const { return !postponed_.empty(); }
  int64_t postponed_bytes() const { return postponed_bytes_; }
  /// Runs the oldest postponed batch, if any, and returns it. That lets the caller decide when its
  /// memory may be reused.
  Products run_oldest();
  void run_postponed();

 private:
  void run(const Product& product) const;
  void own(Operand& operand, const ExpertRows& sorted) const;
  /// Prepares a GEMM for a long wait, by leaving it with exactly the memory that it needs.
  void pack(Product& product) const;

  Stream& compute_;
  Products* collected_ = nullptr;
  std::map<const Parameter*, Product> unpaired_;
  std::deque<Products> postponed_;
  int64_t postponed_bytes_ = 0;
};

}  // namespace weft
