// What the CUTLASS kernels take. They compile slowly, so they include nothing else of weft's.
#pragma once

#include <cstdint>

namespace weft::grouped {

/// With e an expert, and a[e] its rows of `a`:
///   forward          d[e]  = a[e] b[e]'   `b` is stacked
///   input_gradient   d[e]  = a[e] b[e]    `b` is stacked
///   weight_gradient  d[e] += a[e]' b[e]   `d` is stacked, and fp32
enum class Product { forward, input_gradient, weight_gradient };

/// In fp8, `a` is E5M2 in the gradients, results are bf16 or fp32, and sums run only along rows. So
/// the input's gradient takes the transpose of `b`, and the weight's those of `a` and `b`.
enum class Format { bf16, fp16, fp8 };

/// Row-major, and each row starts on 16 bytes.
struct Operand {
  void* data;
  std::int64_t stride;
  const float* scale;  ///< In fp8.
};

struct Problem {
  const std::int32_t* offsets;
  int experts;
  int out;  ///< The rows of one expert's matrix.
  int in;   ///< Its columns.
  Operand a;
  Operand b;
  Operand d;
  /// For transposes of rows. Expert e starts at column (offsets[e] / spacing + e) * spacing.
  int spacing;
  void* scratch;  ///< Of scratch_bytes().
  int gpu;
  void* stream;
};

/// The experts' shapes, addresses and strides lie first, and then CUTLASS's tensor maps.
constexpr std::int64_t table_bytes(std::int64_t experts) { return (experts + 3) / 4 * 256; }
constexpr std::int64_t tensor_map_bytes = std::int64_t{128} << 10;
constexpr std::int64_t scratch_bytes(std::int64_t experts) {
  return table_bytes(experts) + tensor_map_bytes;
}

/// Returns null, or what went wrong.
template <Product product, Format format>
const char* launch(const Problem& problem);

}  // namespace weft::grouped
