#include "tests/kernels/support.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

namespace weft::testing {
namespace {

constexpr unsigned char mark = 0xff;  // Fills the guard bytes. It is a NaN in every float type.
constexpr int64_t margin = 256;

/// A reference implementation of a 16-bit float format, independent of the kernels' conversions.
struct Format {
  int fraction_bits;
  int bias;

  int infinity() const { return 0x7fff >> fraction_bits << fraction_bits; }

  double decode(int bits) const {
    const int magnitude = bits & 0x7fff;
    const int field = std::max(magnitude >> fraction_bits, 1);
    double value =
        std::ldexp(magnitude - ((field - 1) << fraction_bits), field - bias - fraction_bits);
    if (magnitude >= infinity()) value = magnitude == infinity() ? HUGE_VAL : NAN;
    return bits > 0x7fff ? -value : value;
  }

  int encode(double value) const {
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (!std::isfinite(value)) return std::isnan(value) ? 0x7fff : sign | infinity();
    const int exponent = value == 0 ? 1 - bias : std::max(std::ilogb(value), 1 - bias);
    const double steps = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
    const int magnitude = ((exponent + bias - 1) << fraction_bits) + static_cast<int>(steps);
    return sign | std::min(magnitude, infinity());
  }
};

Format format_of(DType dtype) { return dtype == DType::bf16 ? Format{7, 127} : Format{10, 15}; }

template <class T>
T read(const unsigned char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

double decode(DType dtype, const unsigned char* from) {
  if (dtype == DType::fp32) return read<float>(from);
  if (dtype == DType::fp64) return read<double>(from);
  if (dtype == DType::i32) return read<int32_t>(from);
  if (dtype == DType::u8) return *from;
  return format_of(dtype).decode(read<std::uint16_t>(from));
}

void encode(DType dtype, double value, unsigned char* to) {
  const auto write = [to](auto element) { std::memcpy(to, &element, sizeof element); };
  if (dtype == DType::fp32) return write(static_cast<float>(value));
  if (dtype == DType::fp64) return write(value);
  if (dtype == DType::i32) return write(static_cast<int32_t>(value));
  if (dtype == DType::u8) return write(static_cast<unsigned char>(value));
  write(static_cast<std::uint16_t>(format_of(dtype).encode(value)));
}

std::vector<unsigned char> download_bytes(const Tensor& tensor) {
  std::vector<unsigned char> bytes(tensor.bytes());
  stream().transfer(tensor, Tensor::over(bytes.data(), tensor.dtype, tensor.rows, tensor.cols));
  stream().synchronize();
  return bytes;
}

void upload_bytes(std::vector<unsigned char> bytes, const Tensor& to) {
  stream().transfer(Tensor::over(bytes.data(), to.dtype, to.rows, to.cols), to);
  stream().synchronize();
}

}  // namespace

HostMatrix matrix_of(int64_t rows, int64_t cols,
                     const std::function<double(int64_t, int64_t)>& element) {
  HostMatrix matrix(rows, cols);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) matrix(row, col) = element(row, col);
  }
  return matrix;
}

HostMatrix operator+(HostMatrix a, const HostMatrix& b) {
  for (size_t i = 0; i < a.values.size(); ++i) a.values[i] += b.values.at(i);
  return a;
}

HostMatrix column_sums(const HostMatrix& x) {
  HostMatrix sums(1, x.cols);
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t col = 0; col < x.cols; ++col) sums(0, col) += x(row, col);
  }
  return sums;
}

void for_each_layout(const std::vector<Shape>& shapes,
                     const std::function<void(DType, Spacing, Shape)>& check) {
  for (const Shape shape : shapes) {
    for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
      for (const Spacing spacing : {Spacing::dense, Spacing::strided, Spacing::misaligned}) {
        CAPTURE(name_of(dtype), spacing, shape.rows, shape.cols);
        check(dtype, spacing, shape);
      }
    }
  }
}

HostMatrix coarse(int64_t rows, int64_t cols, uint64_t seed, double most) {
  HostMatrix matrix = random_matrix(DType::fp32, rows, cols, seed, 16 * most);
  for (double& value : matrix.values) value = std::round(value) / 16;
  return matrix;
}

HostMatrix random_matrix(DType dtype, int64_t rows, int64_t cols, uint64_t seed, double scale) {
  std::mt19937_64 bits(seed);
  return matrix_of(rows, cols, [&](int64_t, int64_t) {
    return rounded(dtype, static_cast<double>(static_cast<int64_t>(bits())) * 0x1p-63 * scale);
  });
}

double rounded(DType dtype, double value) {
  unsigned char bytes[sizeof(double)];
  encode(dtype, value, bytes);
  return decode(dtype, bytes);
}

DeviceMatrix::DeviceMatrix(DType dtype, int64_t rows, int64_t cols, Spacing spacing)
    : Tensor(Tensor::over(nullptr, dtype, rows, cols)) {
  if (spacing == Spacing::strided) stride = round_up(cols, 16) + 16;
  if (spacing == Spacing::misaligned) stride = cols + 3;
  offset_ = margin + (spacing == Spacing::misaligned ? size_of(dtype) : 0);
  memory_ = stream().allocate(DType::u8, 1, offset_ + rows * stride * size_of(dtype) + margin);
  data = memory_.as<unsigned char>() + offset_;
  upload_bytes(std::vector<unsigned char>(memory_.bytes(), mark), memory_);
}

DeviceMatrix::DeviceMatrix(DType dtype, const HostMatrix& values, Spacing spacing)
    : DeviceMatrix(dtype, values.rows, values.cols, spacing) {
  std::vector<unsigned char> image(memory_.bytes(), mark);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      encode(dtype, values(row, col), &image[offset_ + (row * stride + col) * size_of(dtype)]);
    }
  }
  upload_bytes(std::move(image), memory_);
}

HostMatrix DeviceMatrix::download() const {
  std::vector<unsigned char> image = download_bytes(memory_);
  HostMatrix values = matrix_of(rows, cols, [&](int64_t row, int64_t col) {
    unsigned char* element = &image[offset_ + (row * stride + col) * size_of(dtype)];
    const double value = decode(dtype, element);
    std::fill_n(element, size_of(dtype), mark);
    return value;
  });
  const int64_t bytes_written_outside =
      memory_.bytes() - std::count(image.begin(), image.end(), mark);
  REQUIRE(bytes_written_outside == 0);
  return values;
}

HostMatrix download(const Tensor& tensor) {
  const std::vector<unsigned char> bytes = download_bytes(tensor);
  return matrix_of(tensor.rows, tensor.cols, [&](int64_t row, int64_t col) {
    return decode(tensor.dtype, &bytes[(row * tensor.cols + col) * size_of(tensor.dtype)]);
  });
}

double worst_error(const HostMatrix& actual, const HostMatrix& expected, double floor) {
  REQUIRE(actual.values.size() == expected.values.size());
  double worst = 0;
  for (size_t i = 0; i < actual.values.size(); ++i) {
    const double a = actual.values[i];
    const double e = expected.values[i];
    if (a == e || (std::isnan(a) && std::isnan(e))) continue;
    const double error = std::abs(a - e) / (std::abs(e) + floor);
    worst = std::isnan(error) ? HUGE_VAL : std::max(worst, error);
  }
  return worst;
}

double tolerance(DType dtype) {
  return 2e-6 + (dtype == DType::bf16 ? 0x1p-8 : 0) + (dtype == DType::fp16 ? 0x1p-11 : 0);
}

DeviceTokenRows::DeviceTokenRows(const EvenRows& even, int64_t rows, int64_t sample_count)
    : samples_(DType::i32, matrix_of(1, rows,
                                     [&](int64_t, int64_t row) {
                                       return (even.first_row + row) / even.sample_rows;
                                     })),
      positions_(DType::i32, matrix_of(1, rows,
                                       [&](int64_t, int64_t row) {
                                         return even.first_position +
                                                (even.first_row + row) % even.sample_rows;
                                       })),
      starts_(DType::i32, matrix_of(1, sample_count + 1, [&](int64_t, int64_t sample) {
                return std::clamp<int64_t>(sample * even.sample_rows - even.first_row, 0, rows);
              })) {
  static_cast<TokenRows&>(*this) = {even.first_sample, samples_, positions_, starts_};
}

}  // namespace weft::testing
