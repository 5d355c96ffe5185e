#include "memory/state_checksums.h"

#include <algorithm>
#include <utility>

#include "kernels/elementwise.h"
#include "kernels/update.h"

namespace weft {
namespace {

Buffer allocate_checksums(Device& device, Space space) {
  return device.arena(space).allocate(DType::i32, kernels::checksum_rows, kernels::checksum_cols);
}

uint32_t sum_column(const Tensor& checksums, int64_t col) {
  uint32_t sum = 0;
  for (int64_t row = 0; row < checksums.rows; ++row) {
    sum += checksums.as<uint32_t>()[row * checksums.stride + col];
  }
  return sum;
}

}  // namespace

StateChecksums::StateChecksums(Device& device)
    : device_(device),
      on_device_(allocate_checksums(device, Space::device)),
      downloaded_(allocate_checksums(device, Space::host)),
      on_host_(allocate_checksums(device, Space::host)) {}

void StateChecksums::begin_pass() {
  settle();
  kernels::fill(device_.compute(), 0, on_device_);
  if (!device_.dry()) std::fill_n(on_host_.as<uint32_t>(), on_host_.size(), 0);
}

void StateChecksums::end_pass() {
  device_.compute().transfer(on_device_, downloaded_);
  pending_ = device_.compute().record();
}

void StateChecksums::settle() {
  if (!pending_) return;
  device_.synchronize(*std::exchange(pending_, {}));
  if (device_.dry()) return;
  const uint32_t read = sum_column(downloaded_, 0) + sum_column(on_host_, 0);
  found_damage_ = found_damage_ || read != expected_.value_or(read);
  expected_ = sum_column(downloaded_, 1) + sum_column(on_host_, 1);
}

void StateChecksums::forget() {
  settle();
  expected_.reset();
}

}  // namespace weft
