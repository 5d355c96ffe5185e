// Checks of the tensors that kernels/routing.h describes.
#pragma once

#include "kernels/tensor.h"

namespace weft::portable {

/// Whether `table` is contiguous, of type `dtype`, and has one entry for each of `choices`.
inline bool one_for_each(const Tensor& table, DType dtype, const Tensor& choices) {
  return table.dtype == dtype && table.rows == choices.rows && table.cols == choices.cols &&
         table.contiguous();
}

/// Whether `table` has the type and shape of the choices or the slots of `rows` rows.
inline bool indexes_rows(const Tensor& table, int64_t rows) {
  return table.dtype == DType::i32 && table.rows == rows && table.cols > 0 && table.contiguous();
}

inline int64_t experts_of(const Tensor& offsets) {
  expect(offsets.dtype == DType::i32 && offsets.size() > 1 && offsets.contiguous(),
         "an i32 offset for each expert, and one more");
  return offsets.size() - 1;
}

}  // namespace weft::portable
