#pragma once

#include <string>
#include <vector>

#include "model/layers/feed_forward.h"
#include "model/layers/projections.h"

namespace weft {

class Mlp final : public FeedForward {
 public:
  struct Shape {
    std::vector<std::string> in_modules;
    std::string out_module;
    int64_t width = 0;
    float dropout = 0;
  };

  Mlp(const ModelContext& context, ParameterTable& table, int64_t layer, const Shape& shape);

  /// Everything but the last projection, which a replay does not need.
  std::unique_ptr<Saved> forward(const MicroBatch& batch, const kernels::Values& input,
                                 std::unique_ptr<Saved> replayed) const override;
  /// The residual is optional.
  Buffer add_to(const MicroBatch& batch, Saved& saved, const Tensor& residual) const override;

  Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                  const kernels::Values& input, const Tensor& d_sum) const override;
  Tensor unsummed_bias() const override { return out_.unsummed_bias(); }

 private:
  const ModelContext& context_;
  ShardRange shard_;
  InputProjection in_;
  OutputProjection out_;
};

}  // namespace weft
