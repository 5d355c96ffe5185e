// What kernel tests share: the one device, and matrices in double precision on the host.
#pragma once

#include <functional>
#include <vector>

#include "kernels/device.h"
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

/// Seeded values in [-scale, scale] that `dtype` holds exactly.
HostMatrix random_matrix(DType dtype, int64_t rows, int64_t cols, uint64_t seed, double scale = 1);

/// The nearest value that `dtype` holds.
double rounded(DType dtype, double value);

/// How a tensor lies in its memory: with no gaps, with gaps that keep rows on 16 bytes, or neither.
enum class Spacing { dense, strided, misaligned };

struct Shape {
  int64_t rows;
  int64_t cols;
};

/// Calls `check` for every float type, spacing and shape, and names them if it fails.
void for_each_layout(const std::vector<Shape>& shapes,
                     const std::function<void(DType, Spacing, Shape)>& check);

/// A tensor on the device. All around it lie marked bytes, and `download` checks that they stay.
class DeviceMatrix : public Tensor {
 public:
  DeviceMatrix(DType dtype, const HostMatrix& values, Spacing spacing = Spacing::dense);
  /// For an output: floats start as NaN.
  DeviceMatrix(DType dtype, int64_t rows, int64_t cols, Spacing spacing = Spacing::dense);

  HostMatrix download() const;

 private:
  Buffer memory_;
  int64_t offset_ = 0;  ///< Of the first element, in bytes.
};

HostMatrix download(const Tensor& tensor);

/// The worst |actual - expected| / (|expected| + floor). Infinite if only one of them is NaN.
double worst_error(const HostMatrix& actual, const HostMatrix& expected, double floor = 1);

/// For worst_error: one rounding to `dtype`, after a little arithmetic in fp32.
double tolerance(DType dtype);

}  // namespace weft::testing
