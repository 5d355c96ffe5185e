#include "kernels/update.h"

#include "kernels/host/update.h"
#include "kernels/portable/launch.h"
#include "kernels/portable/update_rule.h"

#ifdef __CUDACC__
namespace weft::portable {
namespace {

/// Updates one pack, and adds its bit sums to the checksums with one atomic for each warp.
template <class Kernel>
struct UpdatePack {
  Kernel kernel;
  uint32_t* checksums;

  template <int W>
  WEFT_INLINE void operator()(Width<W>, int64_t row, int64_t col) const {
    BitSums<W> sums;
    kernel(row, col, sums);
    if (checksums == nullptr) return;
    uint32_t read = sums.read.sum();
    uint32_t written = sums.written.sum();
#if __CUDA_ARCH__ >= 800
    const unsigned active = __activemask();
    read = __reduce_add_sync(active, read);
    written = __reduce_add_sync(active, written);
    // Kokkos numbers the threads of a range along y.
    if (static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x) % warp_size != __ffs(active) - 1) {
      return;
    }
#endif
    uint32_t* line = checksums + blockIdx.x % kernels::checksum_rows * kernels::checksum_cols;
    atomicAdd(line, read);
    atomicAdd(line + 1, written);
  }
};

template <class Kernel>
void launch_update(Stream& stream, const Kernel& kernel, const kernels::UpdateTensors& tensors) {
  const bool packs_fit =
      aligned<wide<float>>({tensors.master, tensors.gradient, tensors.first_moment,
                            tensors.second_moment, tensors.rounded, tensors.direction});
  for_each_pack<wide<float>>(stream, "update", {tensors.any().rows, tensors.any().cols}, packs_fit,
                             UpdatePack<Kernel>{kernel, tensors.checksums.as<uint32_t>()});
}

}  // namespace
}  // namespace weft::portable
#endif

namespace weft::kernels {

using namespace portable;

void update(Stream& stream, const Update& update, const UpdateTensors& tensors) {
  if (tensors.any().size() == 0) return;
  const Launch launch(stream, "update", checked_cost(update, tensors));
  if (launch.dry()) return;
#ifdef __CUDACC__
  with_update_kernel(update, tensors,
                     [&](const auto& kernel) { launch_update(stream, kernel, tensors); });
#else
  host::update(stream.device().host_threads(), update, tensors);
#endif
}

}  // namespace weft::kernels
