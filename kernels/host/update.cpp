// The optimizer update on a CPU. It is compiled for the CPU in every build.
#include "kernels/host/update.h"

#include <atomic>

#include "kernels/portable/host_loop.h"
#include "kernels/portable/update_rule.h"
#include "kernels/runtime/host_launch.h"

namespace weft {

using namespace portable;

void host::update(int threads, const kernels::Update& update,
                  const kernels::UpdateTensors& tensors) {
  constexpr int width = wide<float>;
  const int64_t cols = tensors.any().cols;
  const int64_t packs = divide_up(cols, width);
  const int64_t tasks = tensors.any().rows * packs;
  auto* checksums = tensors.checksums.as<uint32_t>();
  with_update_kernel(update, tensors, [&](const auto& kernel) {
    const auto loop = [cols, packs, checksums, kernel](int64_t first, int64_t last) {
      BitSums<width> sums;
      BitSums<1> tail;
      for (int64_t row = first / packs; row * packs < last; ++row) {
        const int64_t end = std::min((last - row * packs) * width, cols);
        int64_t col = std::max<int64_t>(first - row * packs, 0) * width;
        for (; col + width <= end; col += width) kernel(row, col, sums);
        for (; col < end; ++col) kernel(row, col, tail);
      }
      if (checksums == nullptr) return;
      std::atomic_ref<uint32_t>{checksums[0]} += sums.read.sum() + tail.read.sum();
      std::atomic_ref<uint32_t>{checksums[1]} += sums.written.sum() + tail.written.sum();
    };
    spread(threads_worth_waking(threads, tasks, tensors.any().size()), tasks, vectorised(loop));
  });
}

void kernels::update_on_host(Device& device, const Update& update, const UpdateTensors& tensors) {
  if (tensors.any().size() == 0) return;
  const HostLaunch launch(device, "update_on_host", checked_cost(update, tensors));
  if (!device.dry()) host::update(device.host_threads(), update, tensors);
}

}  // namespace weft
