// Tests each kind of Sgemm directly, because the other tests reach only the one that is fastest on
// this CPU.
#include "kernels/host/sgemm.h"

#include <cmath>

#include "tests/kernels/support.h"

using namespace weft;
using namespace weft::testing;

namespace {

/// Small whole numbers, whose sums are exact in any order.
HostMatrix whole_numbers(int64_t rows, int64_t cols, uint64_t seed) {
  HostMatrix matrix = random_matrix(DType::fp32, rows, cols, seed, 8);
  for (double& value : matrix.values) value = std::round(value);
  return matrix;
}

}  // namespace

TEST_CASE("each kind of sgemm is exact at the edges of its blocks", "[gemm]") {
  const char* limit = GENERATE("baseline", "avx2", "avx512");
  const auto [rows, cols, depth] = GENERATE(table<int64_t, int64_t, int64_t>(
      {{1, 1, 1}, {5, 17, 3}, {6, 64, 16}, {7, 47, 33}, {49, 65, 257}, {101, 531, 40}}));
  const bool transpose_a = GENERATE(false, true);
  const bool transpose_b = GENERATE(false, true);
  const bool adds = GENERATE(false, true);
  CAPTURE(limit, rows, cols, depth, transpose_a, transpose_b, adds);
  const HostMatrix a = transpose_a ? whole_numbers(depth, rows, 1) : whole_numbers(rows, depth, 1);
  const HostMatrix b = transpose_b ? whole_numbers(cols, depth, 2) : whole_numbers(depth, cols, 2);
  const HostMatrix before = whole_numbers(rows, cols, 3);
  const HostMatrix expected = matrix_of(rows, cols, [&, terms = depth](int64_t row, int64_t col) {
    double sum = adds ? before(row, col) : 0;
    for (int64_t k = 0; k < terms; ++k) {
      sum += (transpose_a ? a(k, row) : a(row, k)) * (transpose_b ? b(col, k) : b(k, col));
    }
    return sum;
  });

  const DeviceMatrix stored_a(DType::fp32, a, Spacing::misaligned);
  const DeviceMatrix stored_b(DType::fp32, b, Spacing::misaligned);
  const DeviceMatrix out(DType::fp32, before, Spacing::misaligned);
  host::Sgemm sgemm(widest_cpu_vectors(limit));
  sgemm({stored_a, transpose_a, stored_b, transpose_b, {}, adds ? Tensor(out) : Tensor{}, out});
  CHECK(out.download() == expected);
}

TEST_CASE("a limit narrows the vectors, and never widens them", "[gemm]") {
  const CpuVectors widest = widest_cpu_vectors(nullptr);
  CHECK(widest_cpu_vectors("") == widest);
  CHECK(widest_cpu_vectors("avx512") == widest);
  CHECK(widest_cpu_vectors("avx2") == std::min(widest, CpuVectors::avx2));
  CHECK(widest_cpu_vectors("baseline") == CpuVectors::baseline);
  CHECK_THROWS_WITH(widest_cpu_vectors("sse"), ContainsSubstring("WEFT_CPU_VECTORS must be"));
}
