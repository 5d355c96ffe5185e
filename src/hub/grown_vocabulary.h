#pragma once

#include <vector>

#include "memory/named_tensor.h"

namespace weft::hub {

/// Extends an embedding, a head or its bias with rows for new tokens. A new token gets the mean of
/// the old ones plus a little noise, so that the model's predictions hardly change. Its values
/// depend only on the old values and on their own position, and so not on the layout.
class GrownTensor {
 public:
  /// `files` must outlive this.
  GrownTensor(TensorSource& files, NamedTensor stored)
      : files_(&files), stored_(std::move(stored)) {}

  /// The box may reach past the stored tensor's first dimension.
  void read(const Box& box, const Tensor& out);

 private:
  /// Computes the means. It reads the whole tensor, so only ranks that hold new tokens call it.
  void measure();

  TensorSource* files_;
  NamedTensor stored_;
  std::vector<double> means_;  ///< One for each column. A bias has a single mean.
  std::vector<double> mean_squares_;
};

}  // namespace weft::hub
