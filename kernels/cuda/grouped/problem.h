// The interface of the CUTLASS kernels. They are slow to compile, so they depend on no weft header
// outside this folder.
#pragma once

#include <cstdint>

namespace weft::grouped {

/// The three GEMMs of a linear layer, where e is an expert and a[e] is its rows of `a`:
///   forward          d[e]  = a[e] b[e]^T   `b` stacks the experts' weights
///   input_gradient   d[e]  = a[e] b[e]     `b` stacks the experts' weights
///   weight_gradient  d[e] += a[e]^T b[e]   `d` stacks their gradients, in fp32
enum class Product { forward, input_gradient, weight_gradient };

/// In fp8, `a` is E5M2 in the two gradient GEMMs, and results are bf16 or fp32. An fp8 GEMM only
/// reduces along rows, so input_gradient takes `b` transposed, and weight_gradient takes both `a`
/// and `b` transposed.
enum class Format { bf16, fp16, fp8 };

/// A row-major matrix whose rows are 16-byte aligned.
struct Operand {
  void* data;
  std::int64_t stride;
  const float* scale;  ///< Used only in fp8.
};

struct Problem {
  const std::int32_t* offsets;
  int experts;
  int out;  ///< The rows of one expert's weight matrix.
  int in;   ///< The columns of one expert's weight matrix.
  Operand a;
  Operand b;
  Operand d;
  /// In a transposed fp8 activation or gradient, expert e starts at column
  /// `(offsets[e] / spacing + e) * spacing`.
  int spacing;
  void* scratch;  ///< Device memory of scratch_bytes(experts) bytes.
  /// The number of thread blocks, among which the tiles are dealt in turn. It must be even, and at
  /// most `most_blocks`. An SM runs one block at a time.
  int blocks;
  int gpu;
  void* stream;
};

/// The scratch memory starts with a table of the experts' shapes, addresses and strides, which is
/// followed by CUTLASS's tensor maps.
constexpr std::int64_t table_bytes(std::int64_t experts) { return (experts + 3) / 4 * 256; }
constexpr int most_blocks = 600;
constexpr std::int64_t tensor_map_bytes = std::int64_t{640} * most_blocks;
constexpr std::int64_t scratch_bytes(std::int64_t experts) {
  return table_bytes(experts) + tensor_map_bytes;
}

/// Launches the GEMM in fp8. Returns null on success, and otherwise an error message.
template <Product product>
const char* launch(const Problem& problem);

}  // namespace weft::grouped
