// LoRA. An adapted matrix W computes x W^T + s (dropout(x) A^T) B^T, where s = alpha / rank.
//
//   A  [rank, in]   The factors of a fused matrix's modules are stacked, so x is read only once.
//   B  [out, rank]  Each module has its own, which multiplies its own columns.
//
// Where W is sharded, the factor on that side is sharded with it and the other is replicated. Each
// rank's product is then a term of the sum that W's collective takes anyway, so adapters add no
// communication of activations. The rank is padded with zeros, which get no gradient.
//
// A GEMM of its own for the adapter's term would write the output, and W's GEMM would read it back.
// So where the operands have margins (margin.h), W's parameter gets a *border* with copies of the
// factors, and one slightly deeper GEMM computes both terms:
//
//   | W  B |    out = | x  s x A^T | | W  B |^T        d_x = | d_out  s d_out B | | W |
//   | A    |                                                                      | A |
//
// The Bs lie on a diagonal among zeros. To the store the border is padding, which is never saved.
#pragma once

#include <vector>

#include "model/layers/fused_matrix.h"
#include "model/layers/weight_matrix.h"

namespace weft {

/// The adapters of the modules in one fused matrix.
class Adapter {
 public:
  /// Returns the matrix's parameter with room for a border, if its adapters can use one.
  static std::optional<ParameterSpec> bordered(const ModelContext& context,
                                               const FusedMatrix& matrix, ParameterSpec weight);
  /// Returns nothing if the config adapts none of the modules. The optional `bordered` was declared
  /// as the function above says.
  static std::optional<Adapter> of(const ModelContext& context, ParameterTable& table,
                                   const FusedMatrix& matrix, const Parameter* bordered);

  /// Whether `forward` writes every column of the output.
  bool covers_all_outputs() const { return covers_all_outputs_; }

  /// These two compute Operand::low_rank, unless the operand has it already.
  void project_input(Operand& x) const;
  void project_gradient(Operand& d_out) const;

  /// Takes that product from the margin, where an earlier `project_input` left it.
  void recall_input(Operand& x) const;

  /// These two compute W's term and the adapter's in one GEMM, or else do nothing and return false.
  bool forward_with_base(Operand x, const Tensor& out, const Tensor& bias, const Tensor& addend,
                         const kernels::ActivationPass& pass) const;
  bool input_gradient_with_base(Operand d_out, const Tensor& d_x, const Tensor& addend,
                                const kernels::ActivationPass& pass) const;

  /// Each of these writes the adapter's term plus the optional addend, which may be the output.
  void forward(Operand x, const Tensor& out, const Tensor& addend) const;
  void input_gradient(Operand d_out, const Tensor& d_x, const Tensor& addend) const;
  void add_weight_gradients(Operand x, Operand d_out) const;

 private:
  struct Factor {
    WeightMatrix b;
    int64_t first_output;
    int64_t outputs;
    int64_t first_rank;
    mutable std::optional<int64_t> copied_version;
  };

  Adapter(const ModelContext& context, ParameterTable& table, const FusedMatrix& matrix,
          const std::vector<FusedMatrix::Outputs>& adapted, const Parameter* bordered);

  int64_t all_ranks() const { return std::ssize(factors_) * rank_; }
  bool fits_margin(const Operand& operand) const;
  /// Returns a place for the operand's product of low rank, which is its margin if that fits.
  Operand allocate_low_rank(const Operand& operand) const;
  /// Each returns W with one side of its border, which it first brings up to date.
  Tensor base_beside_b() const;
  Tensor base_above_a() const;
  bool needs_copy(const Parameter& factor, std::optional<int64_t>& copied_version) const;

  bool drops_inputs() const;
  void drop_out(const kernels::Factor& from, const ExpertRows& sorted, const Tensor& to) const;
  /// Returns `x` after dropout, which is `x` itself if there is none.
  Operand dropped(const Operand& x) const;
  void project(const Operand& dropped_x, Operand& x) const;

  const ModelContext& context_;
  int64_t rank_;  ///< With its padding.
  WeightMatrix a_;
  mutable std::optional<int64_t> a_copied_version_;
  std::vector<Factor> factors_;
  const Parameter* bordered_;
  bool covers_all_outputs_;
  uint32_t dropout_site_;
  OperandSource low_rank_inputs_;
  OperandSource low_rank_gradients_;
};

}  // namespace weft
