#pragma once

#include <string>

#include "kernels/fp8.h"
#include "memory/parameter.h"
#include "model/context.h"

namespace weft {

/// Normalises each run of `width` columns: whole rows, or the heads of a row.
class NormLayer {
 public:
  NormLayer(const ModelContext& context, ParameterTable& table, const std::string& module,
            int64_t width);

  struct Saved {
    Buffer out;
    Buffer statistics;
    Buffer fp8_scale;  ///< In place of `out`, after `fused`.
  };

  Saved forward(const Tensor& x) const;
  /// The output as values that a cast to fp8 computes on its way. The first such cast fills
  /// `saved`.
  kernels::Values fused(const Tensor& x, Saved& saved) const;

  /// Turns `gradient` from the output's into the input's.
  Buffer backward(const Tensor& x, const Saved& saved, Buffer gradient) const;
  /// The general form. `gradients` has those of the output, the input and any residual.
  void backward_into(const Tensor& x, const Saved& saved, kernels::NormBackward gradients) const;

 private:
  kernels::Norm norm() const;
  Buffer allocate_statistics(const Tensor& x) const;

  const ModelContext& context_;
  Parameter& weight_;
  Parameter* bias_ = nullptr;
};

}  // namespace weft
