#pragma once

#include <utility>

#include "model/unit.h"

namespace weft {

/// Wraps the embedding or a block that comes before every trained parameter. It saves no
/// activations, and its backward pass computes nothing.
class ForwardOnly final : public Unit {
 public:
  ForwardOnly(std::unique_ptr<Unit> unit, bool is_embedding)
      : unit_(std::move(unit)), is_embedding_(is_embedding) {}

  Result forward(const MicroBatch& batch, Buffer input) const override {
    return {.output = unit_->forward(batch, std::move(input)).output};
  }

  /// A pipeline's schedule expects a message from every stage, so a block passes its buffer on.
  Buffer backward(const MicroBatch& /*batch*/, std::unique_ptr<Saved> /*saved*/,
                  Buffer d_output) const override {
    return is_embedding_ ? Buffer() : std::move(d_output);
  }

  bool has_backward() const override { return false; }

 private:
  std::unique_ptr<Unit> unit_;
  bool is_embedding_;
};

}  // namespace weft
