// A parameter is described once. Initialisation, gradient reduction, the gradient norm, ZeRO,
// import and checkpoints all follow from that description.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "memory/named_tensor.h"
#include "parallel/mesh.h"

namespace weft {

/// How a named tensor fuses several matrices, as GPT-2's c_attn fuses Q, K and V. Its outputs go to
/// the matrices in turn, `widths[i]` of them to matrix i, and round again until none is left.
struct FusedOutputs {
  std::vector<int64_t> widths;  ///< It may be empty if the tensor is one matrix.
  bool are_cols = false;        ///< Whether the tensor is [in, out] instead of [out, in].
};

/// A box of one of the matrices of a named tensor.
struct MatrixBox {
  int64_t matrix = 0;  ///< Its number in the tensor.
  int64_t rows = 0;    ///< This and `cols` are the whole matrix's.
  int64_t cols = 0;
  Box box;
};

/// Finds the matrix that holds a box of `tensor`. The box must lie within one turn of that matrix.
MatrixBox find_matrix(const NamedTensor& tensor, const FusedOutputs& fused, const Box& box);

/// A box of a named tensor, which is stored in a parameter's matrix starting at (row, col).
struct ParameterPart {
  NamedTensor tensor;
  Box box;
  int64_t row = 0;
  int64_t col = 0;
  FusedOutputs fused;
};

/// What a parameter is to the optimizer, which may choose an update rule by it.
enum class ParameterRole {
  hidden_matrix,  ///< A matrix of a block.
  embedding,      ///< A table of embeddings, or a matrix of the output head.
  vector,         ///< A bias or a norm's weight. It does not decay.
  buffer,         ///< It is saved with the weights, and no gradient changes it.
};

/// How a tensor is initialised if no file holds it.
struct Init {
  float deviation = 0;    ///< Of a normal distribution about zero.
  float constant = 0;     ///< Every element's value, if the deviation is 0.
  int64_t zero_row = -1;  ///< The padding token's embedding is not drawn.
  /// If `most` is not 0, the values are the logarithms of uniform ones. The deviation must be 1.
  float least = 0;
  float most = 0;
};

/// The declaration of a named tensor. See architecture/inventory.h.
struct TensorSpec {
  NamedTensor tensor;
  ParameterRole role = ParameterRole::hidden_matrix;
  Init init;
  bool frozen = false;
  bool stays_fp32 = false;  ///< Whether it is used in fp32, whatever the working precision.
  bool skips_fp8 = false;   ///< Whether this matrix of a block stays in 16 bits in an fp8 run.
  FusedOutputs fused;
};

/// This rank's shard of a parameter, which has the same shape on all ranks of a stage. Elements
/// that no part covers are padding. They start at zero and get no gradient, so they stay zero.
struct ParameterSpec {
  ParameterRole role = ParameterRole::hidden_matrix;
  /// A frozen parameter keeps its values. Its `Parameter::gradient` is always empty.
  bool frozen = false;
  bool stays_fp32 = false;
  bool skips_fp8 = false;
  bool transposed = false;  ///< Whether a linear layer's matrix is [in, out] instead of [out, in].
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<ParameterPart> parts;
  Replication replication;

  int64_t size() const { return rows * cols; }
  bool trains() const { return !frozen && role != ParameterRole::buffer; }
  bool decays() const { return role != ParameterRole::vector; }
};

/// The store points `value` and `gradient` at memory while a unit that uses them is acquired.
struct Parameter {
  ParameterSpec spec;
  Tensor value;
  Tensor gradient;      ///< fp32, and accumulated into. Empty unless `spec.trains()`.
  int64_t version = 0;  ///< Incremented whenever the values change.
  /// Whether only WeightGradients writes the gradient, and all of it at once. The store then does
  /// not zero it, but marks it as unset for the first GEMM to overwrite.
  bool gemm_sets_gradient = false;
  mutable bool gradient_is_unset = false;
};

// For optional parameters, such as biases.
inline Tensor value_of(const Parameter* parameter) {
  return parameter != nullptr ? parameter->value : Tensor{};
}
inline Tensor gradient_of(const Parameter* parameter) {
  return parameter != nullptr ? parameter->gradient : Tensor{};
}

/// The parameters that one unit of the model (the embedding, a block, the head) needs at once.
struct UnitParameters {
  int virtual_stage = 0;
  std::vector<Parameter*> parameters;
};

/// One rank's parameters, unit by unit in the order of the forward pass.
class ParameterTable {
 public:
  void begin_unit(int virtual_stage) { units_.push_back({.virtual_stage = virtual_stage}); }

  /// Adds to the current unit. Declaring the same tensor's same box again ties the two uses.
  Parameter& declare(ParameterSpec spec);

  const std::vector<UnitParameters>& units() const { return units_; }

 private:
  std::deque<Parameter> parameters_;
  std::multimap<std::string, Parameter*> by_first_tensor_;
  std::vector<UnitParameters> units_;
};

/// Returns the boxes of named tensors that lie in the flat range [first, first + values.cols) of
/// the parameter's row-major matrix. `values` holds just that range.
std::vector<Segment> segments_of(const ParameterSpec& spec, int64_t first, const Tensor& values,
                                 Space space);

}  // namespace weft
