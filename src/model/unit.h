#pragma once

#include <memory>

#include "model/context.h"

namespace weft {

/// The embedding, a block or the head. Inputs and outputs are this rank's own rows.
class Unit {
 public:
  /// What backward needs. The caller owns it, so any number of micro-batches can be in flight.
  struct Saved {
    virtual ~Saved() = default;
  };

  struct Result {
    Buffer output;
    std::unique_ptr<Saved> saved;
  };

  virtual ~Unit() = default;

  virtual Result forward(const MicroBatch& batch, Buffer input) const = 0;

  /// Adds to the parameters' gradients and returns the input's.
  virtual Buffer backward(const MicroBatch& batch, std::unique_ptr<Saved> saved,
                          Buffer d_output) const = 0;
};

}  // namespace weft
