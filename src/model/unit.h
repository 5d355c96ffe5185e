#pragma once

#include <memory>

#include "model/context.h"

namespace weft {

/// The embedding, one block or the head. Its inputs and outputs are this rank's own rows of the
/// residual stream.
class Unit {
 public:
  /// The activations that the backward pass needs. The caller owns them, so any number of
  /// micro-batches can be in flight.
  struct Saved {
    virtual ~Saved() = default;
  };

  struct SavedInput final : Saved {
    explicit SavedInput(Buffer rows) : input(std::move(rows)) {}
    Buffer input;
  };

  struct Result {
    Buffer output;
    std::unique_ptr<Saved> saved;
  };

  virtual ~Unit() = default;

  virtual Result forward(const MicroBatch& batch, Buffer input) const = 0;

  /// Accumulates the parameters' gradients and returns the gradient of the input.
  virtual Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                          Buffer d_output) const = 0;

  /// If this is false, `backward` needs no parameters.
  virtual bool has_backward() const { return true; }
};

}  // namespace weft
