#pragma once

#include <optional>
#include <vector>

#include "model/attention/rope.h"
#include "model/layers/branch.h"
#include "model/layers/norm_layer.h"
#include "model/unit.h"

namespace weft {

/// A transformer block: attention, and then an MLP or experts. Each of these two branches changes
/// the residual stream x as follows, where a model has any of the three norms, or none:
///
///   x = sum_norm(x + dropout(scale * output_norm(branch(input_norm(x)) + bias)))
///
/// With parallel branches, the second input norm reads the block's input instead.
/// The branches compute in the working precision, even if x and its gradient are kept in fp32.
class Block final : public Unit {
 public:
  /// A pipeline may put the two branches of a block on different stages.
  struct Halves {
    bool attention;
    bool feed_forward;
  };

  Block(const ModelContext& context, ParameterTable& table, const BlockModules& modules,
        const RopeTables& rope_tables, Halves halves = {true, true});

  Result forward(const MicroBatch& batch, Buffer input) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  Buffer d_output) const override;

 private:
  struct Sublayer {
    std::optional<NormLayer> input_norm;
    std::unique_ptr<Branch> branch;
    Parameter* bias;
    std::optional<NormLayer> output_norm;
    DropoutSite dropout;
    std::optional<NormLayer> sum_norm;
  };
  struct SavedSublayer;
  struct SavedBlock;

  /// Declares the parameters in order of use, which is why the branch is made by a callback.
  template <class Modules, class MakeBranch>
  Sublayer make_sublayer(ParameterTable& table, const Modules& modules, const Module& last,
                         DropoutSite dropout, const MakeBranch& make_branch) const;

  Buffer run(const MicroBatch& batch, Buffer x, SavedBlock& saved) const;
  kernels::Values branch_input(const Sublayer& sublayer, const Tensor& input, SavedSublayer& kept,
                               int64_t margin) const;

  const ModelContext& context_;
  size_t first_half_;  ///< 1 if the attention branch is on another stage.
  std::vector<Sublayer> sublayers_;
};

}  // namespace weft
