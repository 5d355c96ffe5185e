#include "model/moe/expert_pool.h"

#include <bit>
#include <cstdio>

#include "base/units.h"

namespace weft {
namespace {

/// Rounding up to a power of two keeps a slowly growing need from adding a slab at every step.
Arena::Slab slab_in(Arena& arena, int64_t bytes) {
  const auto rounded = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)));
  const auto buffer = std::make_shared<Buffer>(arena.allocate(DType::u8, 1, rounded));
  return {buffer, buffer->data};
}

}  // namespace

ExpertPool::ExpertPool(Device& device, int64_t bytes)
    : memory_(device.compute().allocate(DType::u8, 1, bytes)),
      spill_([&device](int64_t size) { return slab_in(device.arena(Space::host), size); }),
      arena_(device.dry() ? Arena::SlabSource()
                          : [this](int64_t size) { return next_slab(size); }) {
  arena_.reserve(bytes);
}

Arena& ExpertPool::arena() {
  // The spilled slabs were sized for one routing, and the next routing will differ.
  if (arena_.slab_count() > 1 && arena_.live_bytes() == 0) arena_.reserve(memory_.bytes());
  return arena_;
}

Arena::Slab ExpertPool::next_slab(int64_t bytes) {
  if (arena_.slab_count() == 0) return {memory_.data, [](void*) {}};
  if (spill_.slab_count() == 0) {
    fmt::print(stderr,
               "warning: a rank's experts got more tokens than fit in their {} of device memory. "
               "The rest spill to host memory, which is slow. These would help: a smaller "
               "train.micro-batch; memory.recompute; a higher memory.limit or moe.balance-loss\n",
               format_bytes(memory_.bytes()));
  }
  return slab_in(spill_, bytes);
}

}  // namespace weft
