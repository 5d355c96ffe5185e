// LoRA. An adapted matrix W computes x W^T + s (dropout(x) A^T) B^T, where s = alpha / rank.
//
//   A  [rank, in]   The factors of a fused matrix's modules are stacked, so x is read only once.
//   B  [out, rank]  Each module has its own, which multiplies its own columns.
//
// Where W is sharded, the factor on that side is sharded with it and the other is replicated. Each
// rank's product is then a term of the sum that W's collective takes anyway, so adapters add no
// communication of activations. The rank is padded with zeros, which get no gradient.
#pragma once

#include <vector>

#include "model/layers/fused_matrix.h"
#include "model/layers/weight_matrix.h"

namespace weft {

/// The adapters of the modules in one fused matrix.
class Adapter {
 public:
  /// Returns nothing if the config adapts none of the modules.
  static std::optional<Adapter> of(const ModelContext& context, ParameterTable& table,
                                   const FusedMatrix& matrix);

  /// Whether `forward` writes every column of the output.
  bool covers_all_outputs() const { return covers_all_outputs_; }

  /// These two compute Operand::low_rank, unless the operand has it already.
  void project_input(Operand& x) const;
  void project_gradient(Operand& d_out) const;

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
  };

  Adapter(const ModelContext& context, ParameterTable& table, const FusedMatrix& matrix,
          const std::vector<FusedMatrix::Outputs>& adapted);

  bool drops_inputs() const;
  void drop_out(const kernels::Factor& from, const ExpertRows& sorted, const Tensor& to) const;
  /// Returns `x` after dropout, which is `x` itself if there is none.
  Operand dropped(const Operand& x) const;
  Operand multiply_by_a(const Operand& dropped_x) const;

  const ModelContext& context_;
  int64_t rank_;  ///< With its padding.
  WeightMatrix a_;
  std::vector<Factor> factors_;
  bool covers_all_outputs_;
  uint32_t dropout_site_;
  OperandSource low_rank_inputs_;
  OperandSource low_rank_gradients_;
};

}  // namespace weft
