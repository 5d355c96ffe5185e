#pragma once

#include "model/projections.h"

namespace weft {

class Mlp {
 public:
  Mlp(const ModelContext& context, ParameterTable& table, int64_t layer);

  struct Saved {
    Buffer expanded;
    Buffer activated;  ///< May be dropped after `add_to`; backward then computes it again.
  };

  /// Everything but the last projection, which a replay does not need.
  Saved forward(const Tensor& input) const;
  Buffer add_to(const MicroBatch& batch, const Saved& saved, const Tensor& residual) const;

  Buffer backward(const MicroBatch& batch, Saved saved, const Tensor& input,
                  const Tensor& d_sum) const;

 private:
  const ModelContext& context_;
  Share share_;
  InputProjection in_;
  OutputProjection out_;
};

}  // namespace weft
