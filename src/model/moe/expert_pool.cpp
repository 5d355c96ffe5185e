#include "model/moe/expert_pool.h"

#include "base/units.h"

namespace weft {

ExpertPool::ExpertPool(Device& device, int64_t bytes)
    : memory_(device.compute().allocate(DType::u8, 1, bytes)),
      arena_(device.dry() ? Arena::SlabSource() : [this](int64_t) { return only_slab(); }) {
  arena_.reserve(bytes);
}

Arena::Slab ExpertPool::only_slab() const {
  if (arena_.slab_count() > 0) {
    fail(
        "the routers sent this rank's experts more tokens than fit in the {} that the memory limit "
        "leaves for them. These would help: a smaller train.micro-batch; memory.recompute; a "
        "higher "
        "memory.limit; in the long run, a higher moe.balance-loss",
        format_bytes(memory_.bytes()));
  }
  return {memory_.data, [](void*) {}};
}

}  // namespace weft
