// GEMM on the CPU. The output is split into tiles, and each tile is computed by one thread.
#include "kernels/runtime/multiplier.h"

#include <algorithm>
#include <array>

#include "kernels/convert.h"
#include "kernels/device.h"
#include "kernels/host/sgemm.h"
#include "kernels/host/threads.h"
#include "kernels/portable/fp8_number.h"

namespace weft::kernels {
namespace {

using portable::Bf16;
using portable::E4M3;
using portable::E5M2;
using portable::to_bf16;

// 16-bit operands are converted to fp32 in square blocks of this size, so each converted element is
// used up to 512 times.
constexpr int64_t block_edge = 512;
constexpr int64_t tile_unit = 16;
// A thread finishes less work than this before another thread could wake up to help.
constexpr int64_t least_thread_flops = 1 << 20;

struct Tile {
  int64_t rows;
  int64_t cols;
};

/// Chooses a tile shape that gives each thread one tile. It is as square as possible, because every
/// tile packs its own operands.
Tile tile_for(const Tensor& out, int threads) {
  Tile best{out.rows, out.cols};
  for (int down = 1; down <= threads; ++down) {
    if (threads % down != 0) continue;
    const Tile tile{std::min(out.rows, round_up(divide_up(out.rows, down), tile_unit)),
                    std::min(out.cols, round_up(divide_up(out.cols, threads / down), tile_unit))};
    if (tile.rows + tile.cols < best.rows + best.cols) best = tile;
  }
  return best;
}

/// Returns the sub-GEMM that computes the tile at (row, col), clipped to the edges of the output.
Gemm part_of(Gemm product, int64_t row, int64_t col, Tile tile) {
  auto& [a, transpose_a, b, transpose_b, bias, addend, out] = product;
  const int64_t rows = std::min(tile.rows, out.rows - row);
  const int64_t cols = std::min(tile.cols, out.cols - col);
  a = transpose_a ? a.col_range(row, rows) : a.row_range(row, rows);
  b = transpose_b ? b.row_range(col, cols) : b.col_range(col, cols);
  if (bias) bias = bias.col_range(col, cols);
  if (addend) addend = addend.row_range(row, rows).col_range(col, cols);
  out = out.row_range(row, rows).col_range(col, cols);
  return product;
}

Gemm member_of(Gemm product, const Batch& batch, int64_t index) {
  const auto advance = [&](Tensor& matrix, int64_t step) {
    if (matrix) matrix.data = matrix.as<std::byte>() + index * step * size_of(matrix.dtype);
  };
  advance(product.a, batch.a_step);
  advance(product.b, batch.b_step);
  advance(product.addend, batch.out_step);
  advance(product.out, batch.out_step);
  return product;
}

/// Dequantises an fp8 matrix to bf16, which represents an fp8 number times a power of two exactly.
Tensor unscaled(const Tensor& matrix, const Tensor& scale, std::vector<Bf16>& storage) {
  std::array<Bf16, 256> values{};
  for (uint32_t byte = 0; byte < values.size(); ++byte) {
    const float value = matrix.dtype == DType::fp8 ? E4M3::decode(byte) : E5M2::decode(byte);
    values[byte] = to_bf16(value * *scale.as<float>());
  }
  storage.resize(matrix.size());
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const uint8_t* bytes = matrix.row_range(row, 1).as<uint8_t>();
    std::transform(bytes, bytes + matrix.cols, &storage[row * matrix.cols],
                   [&](uint8_t byte) { return values[byte]; });
  }
  return Tensor::over(storage.data(), DType::bf16, matrix.rows, matrix.cols);
}

/// Computes tiles on one thread, with that thread's scratch memory.
class TileMultiplier {
 public:
  void multiply(const Gemm& product, const Batch& batch) {
    const Tensor& out = product.out;
    const Tensor sums = out.dtype == DType::fp32 ? out : sums_.matrix(out.rows, out.cols);
    bool started = start_sums(product, sums);
    if (started) scale(sums, batch.addend_scale / batch.product_scale);
    const int64_t depth = depth_of(product);
    const int64_t step = product.a.dtype == DType::fp32 ? depth : block_edge;
    for (int64_t first = 0; first < depth; first += step, started = true) {
      const int64_t count = std::min(step, depth - first);
      const Tensor a = product.transpose_a ? product.a.row_range(first, count)
                                           : product.a.col_range(first, count);
      const Tensor b = product.transpose_b ? product.b.col_range(first, count)
                                           : product.b.row_range(first, count);
      sgemm_({.a = widened(a, a_),
              .transpose_a = product.transpose_a,
              .b = widened(b, b_),
              .transpose_b = product.transpose_b,
              .addend = started ? sums : Tensor{},
              .out = sums});
    }
    scale(sums, batch.product_scale);
    if (sums.data != out.data) host::convert(sums, out);
  }

 private:
  static void scale(const Tensor& sums, float factor) {
    if (factor == 1) return;
    for (int64_t row = 0; row < sums.rows; ++row) {
      float* values = sums.as<float>() + row * sums.stride;
#pragma omp simd
      for (int64_t col = 0; col < sums.cols; ++col) values[col] *= factor;
    }
  }

  static Tensor widened(const Tensor& matrix, host::Scratch& scratch) {
    if (matrix.dtype == DType::fp32) return matrix;
    const Tensor wide = scratch.matrix(matrix.rows, matrix.cols);
    host::convert(matrix, wide);
    return wide;
  }

  /// Initialises `sums` with bias + addend. Returns false, having written nothing, if both are
  /// absent.
  bool start_sums(const Gemm& product, const Tensor& sums) {
    const bool has_addend = static_cast<bool>(product.addend);
    if (has_addend && product.addend.data != sums.data) host::convert(product.addend, sums);
    if (!product.bias) return has_addend;
    const float* bias = widened(product.bias, b_).as<float>();
    for (int64_t row = 0; row < sums.rows; ++row) {
      float* values = sums.as<float>() + row * sums.stride;
      if (has_addend) {
#pragma omp simd
        for (int64_t col = 0; col < sums.cols; ++col) values[col] += bias[col];
      } else {
        std::copy_n(bias, sums.cols, values);
      }
    }
    return true;
  }

  host::Sgemm sgemm_;
  host::Scratch a_;
  host::Scratch b_;
  host::Scratch sums_;
};

class HostMultiplier : public Multiplier {
 public:
  explicit HostMultiplier(int threads) : threads_(threads) { host::prepare_blas(); }

  void multiply(const Gemm& product, const Batch& batch) override {
    const Tensor& out = product.out;
    const int64_t flops = 2 * batch.count * out.size() * depth_of(product);
    const int threads = flops < 2 * least_thread_flops ? 1 : narrow(std::ssize(threads_));
    Tile tile = tile_for(out, threads);
    if (product.a.dtype != DType::fp32) {
      tile = {std::min(tile.rows, block_edge), std::min(tile.cols, block_edge)};
    }
    const int64_t across = divide_up(out.cols, tile.cols);
    const int64_t tiles = across * divide_up(out.rows, tile.rows);
    host::share_out(batch.count * tiles, threads, [&](int64_t task, int thread) {
      const int64_t index = task % tiles;
      threads_[thread].multiply(
          part_of(member_of(product, batch, task / tiles), index / across * tile.rows,
                  index % across * tile.cols, tile),
          batch);
    });
  }

  bool takes_fp8() const override { return true; }

  void multiply_fp8(const Fp8Gemm& scaled) override {
    Gemm product = without_scales(scaled);
    product.a = unscaled(scaled.a, scaled.a_scale, unscaled_a_);
    product.b = unscaled(scaled.b, scaled.b_scale, unscaled_b_);
    multiply(product, {});
  }

 private:
  std::vector<TileMultiplier> threads_;
  std::vector<Bf16> unscaled_a_;
  std::vector<Bf16> unscaled_b_;
};

}  // namespace

std::unique_ptr<Multiplier> open_multiplier(Device& device) {
  return std::make_unique<HostMultiplier>(device.host_threads());
}

}  // namespace weft::kernels
