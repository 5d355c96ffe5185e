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
    Buffer fp8_scale;  ///< In place of `out`, after `defer`.
  };

  Saved forward(const Tensor& x) const;
  /// Computes nothing: the cast of `output` to fp8 will.
  Saved defer(const Tensor& x) const;
  /// After either. Makes `saved.out` again if it was dropped.
  kernels::Values output(const Tensor& x, Saved& saved) const;

  /// Turns `gradient` from the output's into the input's, plus the optional `d_residual`, whose
  /// column sums it adds to the optional `residual_sums`.
  void backward(const Tensor& x, const Saved& saved, const Tensor& gradient,
                const Tensor& d_residual = {}, const Tensor& residual_sums = {}) const;

 private:
  kernels::Norm norm() const;
  Buffer allocate_statistics(const Tensor& x) const;

  const ModelContext& context_;
  Parameter& weight_;
  Parameter* bias_ = nullptr;
};

}  // namespace weft
