#pragma once

#include "model/layers/projections.h"

namespace weft {

class Mlp final : public Branch {
 public:
  Mlp(const ModelContext& context, ParameterTable& table, const MlpModules& modules);

  bool fuses(const kernels::Values& input) const override { return in_.fuses(input); }
  bool needs_input_again() const override { return in_.trains(); }
  bool takes_margin() const override { return true; }
  std::unique_ptr<Saved> forward(const MicroBatch& batch, const kernels::Values& input,
                                 std::unique_ptr<Saved> replayed) const override;
  Buffer finish(const MicroBatch& batch, Saved& saved, const Epilogue& epilogue) const override;
  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  const kernels::Values& input, Operand d_output) const override;

 private:
  const ModelContext& context_;
  ShardRange shard_;
  InputProjection in_;
  OutputProjection out_;
};

}  // namespace weft
