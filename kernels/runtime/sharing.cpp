#include "kernels/sharing.h"

#include <algorithm>

#include "kernels/runtime/state.h"

namespace weft::kernels {

void Sharing::leave_room(int multiprocessors, int64_t bytes) {
  constexpr int64_t flops_per_byte = 1400;  // This is 500 TFLOP/s beside 360 GB/s.
  taken_ = multiprocessors;
  shared_flops_ = flops_per_byte * bytes;
}

void Sharing::count(int64_t flops) { shared_flops_ = std::max<int64_t>(shared_flops_ - flops, 0); }

int Sharing::blocks_for(int64_t flops, int multiprocessors) {
  // Late blocks would lose the time for which the collective runs, and fewer blocks lose a fixed
  // fraction of the kernel's time.
  const int left = multiprocessors - taken_;
  const bool leaves_room = left >= taken_ && shared_flops_ * left > flops * taken_;
  count(flops);
  if (leaves_room) return left;
  if (!expects_collectives_) return multiprocessors;
  // A block takes some microseconds to start, so a wave should last for hundreds.
  constexpr int64_t wave_flops = 150'000'000'000;
  constexpr int64_t most_waves = 4;
  return multiprocessors * narrow(std::clamp<int64_t>(flops / wave_flops, 1, most_waves));
}

Sharing& sharing_of(Device& device) { return device.state().sharing; }

}  // namespace weft::kernels
