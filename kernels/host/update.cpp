// The optimizer update for shards that are offloaded to host memory. It is compiled for the CPU in
// every build.
#include "kernels/update.h"

#include "kernels/portable/host_loop.h"
#include "kernels/portable/update_rule.h"
#include "kernels/runtime/host_launch.h"

namespace weft::kernels {

using namespace portable;

void update_on_host(Device& device, const Update& update, const UpdateTensors& tensors) {
  const int64_t size = tensors.master.size();
  if (size == 0) return;
  const HostLaunch launch(device, "update_on_host", checked_cost(update, tensors));
  if (device.dry()) return;
  with_float_type(tensors.rounded.dtype, [&]<class T>(T) {
    constexpr int width = wide<float>;
    const auto loop = [size, kernel = UpdateKernel<T>(update, tensors)](int64_t first,
                                                                        int64_t last) {
      const int64_t end = std::min(last * width, size);
      int64_t at = first * width;
      for (; at + width <= end; at += width) kernel(Width<width>{}, 0, at);
      for (; at < end; ++at) kernel(Width<1>{}, 0, at);
    };
    const int64_t packs = divide_up(size, width);
    spread(threads_worth_waking(device.host_threads(), packs, size), packs, vectorised(loop));
  });
}

}  // namespace weft::kernels
