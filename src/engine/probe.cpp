#include "engine/probe.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <random>
#include <set>
#include <vector>

#include "base/hash.h"
#include "kernels/determinism.h"
#include "kernels/elementwise.h"
#include "kernels/gemm.h"
#include "kernels/norm.h"
#include "kernels/update.h"

namespace weft {
namespace {

// A product of the largest side gives work to every SM of a GPU.
constexpr int64_t largest_gpu_side = 4096;
constexpr int64_t largest_cpu_side = 128;
constexpr int64_t least_side = 8;
// With 256 terms of whole numbers up to 127, every partial sum is exact in fp32. The product then
// has the same bits in any order of summation, which depends on the library and on the threads.
constexpr int64_t deepest_probe = 256;
constexpr int largest_factor = 127;
// This power of two keeps the product within the range of fp16.
constexpr float factor_unit = 1.0F / 64;

/// Fills `product` with x x^T for a random x, and returns whether its sum is the known one.
bool multiply_exactly(Stream& stream, DType dtype, uint64_t seed, const Tensor& product) {
  const int64_t side = product.rows;
  const int64_t depth = std::min(side, deepest_probe);
  std::minstd_rand random(static_cast<uint32_t>(seed));
  std::vector<float> values(side * depth);
  std::vector<double> column_sums(depth);
  for (int64_t row = 0; row < side; ++row) {
    for (int64_t col = 0; col < depth; ++col) {
      const int whole = static_cast<int>(random() % (2 * largest_factor + 1)) - largest_factor;
      const float value = static_cast<float>(whole) * factor_unit;
      values[row * depth + col] = value;
      column_sums[col] += value;
    }
  }
  // The elements of x x^T add up to the squares of the column sums of x.
  double expected = 0;
  for (const double sum : column_sums) expected += sum * sum;

  const Buffer wide = stream.allocate(DType::fp32, side, depth);
  const Buffer x = stream.allocate(dtype, side, depth);
  const Buffer total = stream.allocate(DType::fp64, 1, 1);
  stream.transfer(Tensor::over(values.data(), DType::fp32, side, depth), wide);
  kernels::copy(stream, wide, x);
  kernels::gemm(stream, {.a = x, .b = x, .transpose_b = true, .out = product});
  kernels::fill(stream, 0, total);
  kernels::add_sum(stream, product, total);
  double actual = 0;
  stream.transfer(total, Tensor::over(&actual, DType::fp64, 1, 1));
  stream.synchronize();
  return actual == expected;
}

/// Passes the fp32 `values` through a norm and an activation, and sums their bits before and after.
uint32_t checksum_of_layers(Stream& stream, DType dtype, uint64_t seed, const Tensor& values) {
  const int64_t side = values.rows;
  const Buffer rounded = stream.allocate(dtype, side, side);
  const Buffer normed = stream.allocate(dtype, side, side);
  const Buffer weight = stream.allocate(DType::fp32, 1, side);
  const Buffer statistics = stream.allocate(DType::fp32, side, 2);
  const Buffer sums = stream.allocate(DType::i32, kernels::checksum_rows, kernels::checksum_cols);
  const auto add_to_sums = [&] {
    kernels::update(stream, {.rule = kernels::UpdateFormula::checksum},
                    {.master = values, .checksums = sums});
  };
  kernels::fill(stream, 0, sums);
  add_to_sums();
  kernels::copy(stream, values, rounded);
  kernels::fill_normal(stream, {.seed = seed}, weight);
  kernels::norm_forward(stream, {.epsilon = 1e-6F, .weight = weight}, rounded, normed, statistics);
  kernels::activation_forward(stream, {}, normed, rounded);
  kernels::copy(stream, rounded, values);
  add_to_sums();

  std::array<uint32_t, kernels::checksum_rows * kernels::checksum_cols> words{};
  stream.transfer(sums, Tensor::over(words.data(), DType::i32, sums.rows, sums.cols));
  stream.synchronize();
  uint32_t checksum = 0;
  for (int64_t row = 0; row < sums.rows; ++row) checksum += words[row * sums.cols];
  return checksum;
}

}  // namespace

int64_t probe_side(Device& device) {
  // Three fp32 matrices, and as much again in case the free memory is in several pieces.
  constexpr int64_t bytes_per_element = 24;
  const Arena& arena = device.arena(Space::device);
  int64_t side = device.options().gpu ? largest_gpu_side : largest_cpu_side;
  while (side > least_side &&
         side * side * bytes_per_element > arena.peak_bytes() - arena.live_bytes()) {
    side /= 2;
  }
  return side;
}

ProbeResult run_probe(Device& device, DType dtype, int64_t side, uint64_t seed) {
  const DeterministicScope deterministic(device);
  Stream& compute = device.compute();
  const Buffer product = compute.allocate(DType::fp32, side, side);
  const bool is_exact = multiply_exactly(compute, dtype, seed, product);
  return {is_exact, checksum_of_layers(compute, dtype, seed, product)};
}

std::string device_kind(const Device& device) {
  Digest kind;
  kind.add(device.name());
  if (device.options().gpu) return kind.text();
  // The kernels choose their instructions by the processor's model and flags.
  const std::set<std::string> fields{"model name", "flags", "Features", "CPU part"};
  std::ifstream processors("/proc/cpuinfo");
  for (std::string line; std::getline(processors, line) && !line.empty();) {
    if (fields.contains(line.substr(0, line.find('\t')))) kind.add(line);
  }
  return kind.text();
}

}  // namespace weft
