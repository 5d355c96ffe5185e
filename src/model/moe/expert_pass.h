#pragma once

#include <functional>
#include <memory>

#include "model/moe/experts.h"
#include "model/moe/rounds.h"

namespace weft {

/// Takes one micro-batch's rows through one layer's routed experts, wherever those are, and keeps
/// what the backward pass needs. Its results and gradients have one matrix of slots for each
/// expert-tensor rank, as kernels::ExpertResults describes.
class ExpertPass {
 public:
  /// Work that does not depend on the experts, and can cover their all-to-alls. It is called once.
  using Meanwhile = std::function<void()>;

  struct Gradients {
    Buffer d_slots;  ///< The gradient of each slot's input, which may be followed by more columns.
    Tensor dots;     ///< Present if Experts::gives_dots.
    Buffer dot_storage;
  };

  virtual ~ExpertPass() = default;

  virtual const Tensor& slots() const = 0;
  virtual void forward(const MicroBatch& batch, const Tensor& input,
                       const Meanwhile& meanwhile) = 0;
  /// Makes the compute stream wait for the results. The caller may take or free them.
  virtual Buffer& results() = 0;
  /// Frees all but the sorting, so that `forward` can run again.
  virtual void drop_activations() = 0;
  /// The first matrix of `d_results` is the gradient of each slot's result. Unless the experts give
  /// dot products, the buffer must be as large as the results.
  virtual Gradients backward(const MicroBatch& batch, const Tensor& input, Buffer d_results,
                             const Meanwhile& meanwhile) = 0;
};

/// For experts that are all on this rank. The host never waits for the device.
std::unique_ptr<ExpertPass> start_local_pass(const ModelContext& context, const Experts& experts,
                                             int64_t layer, const Tensor& choices);

/// Chooses the limits of a layer's rounds, and sets memory aside for them in the expert pool.
RoundLimits prepare_rounds(const ModelContext& context, const Experts& experts);
/// Collective, as are the pass's `forward` and `backward`.
std::unique_ptr<ExpertPass> start_dispatched_pass(const ModelContext& context,
                                                  const Experts& experts, const RoundLimits& limits,
                                                  const Tensor& choices);

}  // namespace weft
