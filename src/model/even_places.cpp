#include "model/even_places.h"

#include <algorithm>
#include <vector>

namespace weft {

EvenPlaces::EvenPlaces(const ModelContext& context) {
  const RowLayout& rows = context.rows;
  Stream& compute = context.compute;
  storage_ = compute.allocate(DType::i32, 1, rows.all_rows + rows.own_rows + rows.samples + 1);
  positions = storage_.col_range(0, rows.all_rows);
  samples = storage_.col_range(rows.all_rows, rows.own_rows);
  starts = storage_.col_range(rows.all_rows + rows.own_rows, rows.samples + 1);
  if (compute.device().dry()) return;

  std::vector<int32_t> values;
  values.reserve(storage_.cols);
  const auto append = [&](int64_t value) { values.push_back(narrow<int32_t>(value)); };
  for (int64_t row = 0; row < rows.all_rows; ++row) append(rows.position(row));
  for (int64_t row = 0; row < rows.own_rows; ++row) {
    append(std::min((rows.first_own_row + row) / rows.sample_rows, rows.samples - 1));
  }
  for (int64_t sample = 0; sample <= rows.samples; ++sample) {
    append(std::clamp<int64_t>(sample * rows.sample_rows - rows.first_own_row, 0, rows.own_rows));
  }
  compute.transfer(Tensor::over(values.data(), DType::i32, 1, storage_.cols), storage_);
  compute.synchronize();
}

}  // namespace weft
