// Support for the kernel tests: the shared device, and double-precision matrices on the host.
#pragma once

#include <functional>
#include <vector>

#include "kernels/device.h"
#include "kernels/random.h"
#include "tests/support/catch.h"

namespace weft::testing {

/// The process's real device. It is deterministic unless the command line starts with --atomics.
Device& device();
inline Stream& stream() { return device().compute(); }

struct HostMatrix {
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<double> values;

  HostMatrix(int64_t rows, int64_t cols, double value = 0)
      : rows(rows), cols(cols), values(rows * cols, value) {}

  double& operator()(int64_t row, int64_t col) { return values[row * cols + col]; }
  double operator()(int64_t row, int64_t col) const { return values[row * cols + col]; }
  bool operator==(const HostMatrix&) const = default;
};

HostMatrix matrix_of(int64_t rows, int64_t cols,
                     const std::function<double(int64_t row, int64_t col)>& element);

HostMatrix operator+(HostMatrix a, const HostMatrix& b);
HostMatrix column_sums(const HostMatrix& x);

/// Returns seeded random values in [-scale, scale] that `dtype` represents exactly.
HostMatrix random_matrix(DType dtype, int64_t rows, int64_t cols, uint64_t seed, double scale = 1);

/// Returns seeded multiples of 1/16 up to `most`, whose products sum exactly in fp32 in any order.
HostMatrix coarse(int64_t rows, int64_t cols, uint64_t seed, double most);

/// Rounds `value` to the nearest value of `dtype`.
double rounded(DType dtype, double value);

/// A tensor's memory layout: contiguous, padded with 16-byte aligned rows, or padded and
/// misaligned.
enum class Spacing { dense, strided, misaligned };

struct Shape {
  int64_t rows;
  int64_t cols;
};

/// Calls `check` for every float type, spacing and shape, and reports the combination on failure.
void for_each_layout(const std::vector<Shape>& shapes,
                     const std::function<void(DType, Spacing, Shape)>& check);

/// A tensor on the device, surrounded by guard bytes. `download` checks that they are unchanged.
class DeviceMatrix : public Tensor {
 public:
  DeviceMatrix(DType dtype, const HostMatrix& values, Spacing spacing = Spacing::dense);
  /// Creates an output tensor. Floats start as NaN, which exposes elements that are never written.
  DeviceMatrix(DType dtype, int64_t rows, int64_t cols, Spacing spacing = Spacing::dense);

  HostMatrix download() const;

 private:
  Buffer memory_;
  int64_t offset_ = 0;  ///< The byte offset of the first element in `memory_`.
};

HostMatrix download(const Tensor& tensor);

/// Returns the largest |actual - expected| / (|expected| + floor), or infinity if a NaN in one
/// matrix is not matched in the other.
double worst_error(const HostMatrix& actual, const HostMatrix& expected, double floor = 1);

/// The bound on worst_error for a few fp32 operations followed by one rounding to `dtype`.
double tolerance(DType dtype);

/// Rows of samples of equal length. With i = first_row + r, row r is position `first_position + i %
/// sample_rows` of sample `first_sample + i / sample_rows`.
struct EvenRows {
  int64_t first_sample = 0;
  int64_t first_position = 0;
  int64_t sample_rows = 1;
  int64_t first_row = 0;
};

/// The TokenRows of the first `rows` such rows, with the starts of `sample_count` samples.
class DeviceTokenRows : public TokenRows {
 public:
  DeviceTokenRows(const EvenRows& even, int64_t rows, int64_t sample_count = 1);

 private:
  DeviceMatrix samples_;
  DeviceMatrix positions_;
  DeviceMatrix starts_;
};

}  // namespace weft::testing
