// gpt-oss's files hold all experts of a layer in four tensors, whose matrices are [experts, in,
// out] and whose gate and up columns alternate. weft holds each expert's modules apart, as [out,
// in].
#pragma once

#include "hub/tensor_matching.h"

namespace weft {

struct ExpertStack {
  NamedTensor tensor;
  /// The names of weft's tensors: for each expert in turn, one for each alternating column.
  std::vector<std::string> parts;

  int64_t experts() const { return tensor.shape[0]; }
  int64_t parts_per_expert() const { return std::ssize(parts) / experts(); }
  bool is_bias() const { return tensor.shape.size() == 2; }
};

/// Returns none for a family that is not published in this form.
std::vector<ExpertStack> expert_stacks(const ModelConfig& config);

/// Replaces each stack with its parts. Refuses a misshapen one by its name.
void unstack_experts(StoredParts& stored, const ModelConfig& config, const std::string& origin);

/// Reads a box of a stack from a source that has its parts.
void read_stack(TensorSource& parts, const ExpertStack& stack, const Box& box, const Tensor& out);

}  // namespace weft
