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
  };

  Saved forward(const Tensor& x) const;
  /// Leaves out the output, for a cast to fp8 to compute.
  Saved measure(const Tensor& x) const;
  /// After either.
  kernels::Values output(const Tensor& x, const Saved& saved) const;

  /// Turns `gradient` from the output's into the input's, plus the optional `d_residual`.
  void backward(const Tensor& x, const Saved& saved, const Tensor& gradient,
                const Tensor& d_residual = {}) const;

 private:
  kernels::Norm norm() const;
  Saved run(const Tensor& x, Buffer out) const;

  const ModelContext& context_;
  Parameter& weight_;
  Parameter* bias_ = nullptr;
};

}  // namespace weft
