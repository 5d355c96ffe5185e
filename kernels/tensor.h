#pragma once

#include <cstddef>
#include <string_view>

#include "base/counts.h"

namespace weft {

/// fp8 is E4M3. fp8_wide is E5M2, which gives up one bit of precision for more range.
enum class DType { fp32, bf16, fp16, fp64, i32, u8, fp8, fp8_wide };

constexpr int64_t size_of(DType dtype) {
  constexpr int64_t sizes[] = {4, 2, 2, 8, 4, 1, 1, 1};
  return sizes[static_cast<int>(dtype)];
}

constexpr std::string_view name_of(DType dtype) {
  constexpr std::string_view names[] = {"fp32", "bf16", "fp16", "fp64",
                                        "i32",  "u8",   "fp8",  "fp8 (E5M2)"};
  return names[static_cast<int>(dtype)];
}

/// A non-owning view of a row-major matrix. A vector is a matrix of one row, and a
/// default-constructed Tensor stands for an absent one.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::fp32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  ///< Elements from one row to the next.

  static Tensor over(void* data, DType dtype, int64_t rows, int64_t cols) {
    return {data, dtype, rows, cols, cols};
  }

  explicit operator bool() const { return data != nullptr; }
  int64_t size() const { return rows * cols; }
  int64_t bytes() const { return size() * size_of(dtype); }
  bool contiguous() const { return stride == cols || rows <= 1; }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  Tensor row_range(int64_t first, int64_t count) const {
    expect(first >= 0 && count >= 0 && first + count <= rows, "rows inside the tensor");
    return {at(first * stride), dtype, count, cols, stride};
  }

  Tensor col_range(int64_t first, int64_t count) const {
    expect(first >= 0 && count >= 0 && first + count <= cols, "columns inside the tensor");
    return {at(first), dtype, rows, count, stride};
  }

  Tensor reshaped(int64_t new_rows, int64_t new_cols) const {
    expect(contiguous() && new_rows * new_cols == size(), "a reshape to keep every element");
    return over(data, dtype, new_rows, new_cols);
  }

  Tensor flat() const { return reshaped(1, size()); }

 private:
  void* at(int64_t element) const { return as<std::byte>() + element * size_of(dtype); }
};

}  // namespace weft
