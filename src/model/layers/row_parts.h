// Splits a tensor-parallel collective and its GEMM into parts, so that one part is multiplied while
// another is communicated.
#pragma once

#include <utility>
#include <vector>

#include "model/context.h"

namespace weft {

/// The same range of every tensor rank's own rows. A collective on it moves one contiguous block,
/// so a matrix of all rows can have two orders:
///
///   token order   rank 0's parts, then rank 1's parts, ...
///   part order    every rank's part 0, then every rank's part 1, ...
struct RowPart {
  int64_t first = 0;
  int64_t count = 0;
  int ranks = 1;

  Tensor of_own(const Tensor& own) const { return own.row_range(first, count); }
  /// Returns the part's block of a matrix in part order.
  Tensor block_of(const Tensor& all) const { return all.row_range(first * ranks, count * ranks); }

  /// These copy between a block and a contiguous matrix in token order.
  void pack(Stream& compute, const Tensor& all, const Tensor& block) const;
  void unpack(Stream& compute, const Tensor& block, const Tensor& all) const;
};

/// Chooses the parts for one or more projections. The choice depends only on the shapes and the
/// deck, so all ranks make the same one, in both passes.
class RowParts {
 public:
  /// A GEMM of all rows that follows an all-gather or precedes a reduce-scatter.
  struct Product {
    int64_t inputs = 0;
    int64_t outputs = 0;
    int64_t communicated = 0;  ///< The columns of the matrix that is gathered or summed.
  };

  /// For one projection whose sharded side is in token order.
  static RowParts in_token_order(const ModelContext& context, const Product& product) {
    return {context, {product}, product.inputs + product.outputs - product.communicated};
  }
  /// For both projections of an MLP. Its activation function takes rows in any order, so they stay
  /// in part order from the gather to the sum, and are never copied.
  static RowParts for_mlp(const ModelContext& context, int64_t width);

  bool keeps_token_order() const { return copied_cols_ > 0; }
  /// Returns the parts of the present micro-batch. Gathers take them in this order, and sums in
  /// reverse.
  const std::vector<RowPart>& get() const;

 private:
  RowParts(const ModelContext& context, std::vector<Product> products, int64_t copied_cols)
      : context_(context), products_(std::move(products)), copied_cols_(copied_cols) {}

  std::vector<RowPart> choose() const;
  double estimate_seconds(const std::vector<RowPart>& parts) const;

  const ModelContext& context_;
  std::vector<Product> products_;
  int64_t copied_cols_;
  mutable int64_t own_rows_ = -1;  ///< The number of rows that `parts_` was chosen for.
  mutable std::vector<RowPart> parts_;
};

/// How many columns a weight gradient's GEMM needs, beside the hidden size, to last as long as one
/// tensor-parallel collective.
int64_t width_that_hides_a_collective(const ModelContext& context);

}  // namespace weft
