// Takes apart the parameter of a linear layer, which may fuse several named matrices, and may stack
// them for several experts.
#pragma once

#include <string>
#include <vector>

#include "memory/parameter.h"

namespace weft {

class FusedMatrix {
 public:
  /// The outputs that belong to one named matrix, with their padding.
  struct Outputs {
    std::string tensor;  ///< In a stack, the name is that of the first expert's.
    int64_t first = 0;
    int64_t count = 0;
  };

  explicit FusedMatrix(const ParameterSpec& spec);

  int64_t experts() const { return experts_; }  ///< It is 1 for a matrix that is not stacked.
  const std::vector<Outputs>& outputs() const { return outputs_; }
  /// Whether this rank has only some of the named matrices' inputs, as in a row-parallel layer.
  bool shards_inputs() const;

  /// Returns the parameter that has only these outputs of each expert, as [out, in].
  ParameterSpec select(int64_t first, int64_t count) const;

 private:
  ParameterSpec spec_;  ///< It is [out, in], whatever the orientation on disk.
  bool transposed_;
  int64_t experts_ = 1;
  std::vector<Outputs> outputs_;
};

}  // namespace weft
