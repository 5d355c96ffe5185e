#pragma once

#include <memory>

#include "kernels/fp8.h"
#include "model/context.h"

namespace weft {

/// A block's second branch: one MLP, or a mixture of experts. It takes and gives own rows.
class FeedForward {
 public:
  struct Saved {
    virtual ~Saved() = default;

    /// After `add_to`: what a replay must not work out again, if there is anything.
    virtual std::unique_ptr<Saved> take_for_replay() { return nullptr; }
  };

  virtual ~FeedForward() = default;

  /// All that backward needs, and no more. A replay passes what `take_for_replay` gave.
  virtual std::unique_ptr<Saved> forward(const MicroBatch& batch, const kernels::Values& input,
                                         std::unique_ptr<Saved> replayed) const = 0;
  /// residual + dropout(the branch)
  virtual Buffer add_to(const MicroBatch& batch, Saved& saved, const Tensor& residual) const = 0;

  /// The gradient of the input. That of the residual is `d_sum` itself.
  virtual Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                          const kernels::Values& input, const Tensor& d_sum) const = 0;
  /// As OutputProjection's.
  virtual Tensor unsummed_bias() const = 0;
};

}  // namespace weft
