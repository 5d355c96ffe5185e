#include "model/moe/expert_pool.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <limits>

#include "base/units.h"

namespace weft {
namespace {

/// Allows for the gaps between kept buffers.
constexpr double pool_margin = 17.0 / 16;

/// Rounding up to a power of two keeps a slowly growing need from adding a slab at every step.
Arena::Slab slab_in(Arena& arena, int64_t bytes) {
  const auto rounded = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)));
  const auto buffer = std::make_shared<Buffer>(arena.allocate(DType::u8, 1, rounded));
  return {buffer, buffer->data};
}

}  // namespace

int64_t ExpertPool::Needs::bytes_for(double load) const {
  const double kept = std::ceil(pool_margin * load * static_cast<double>(kept_bytes));
  return round_up(round_bytes + static_cast<int64_t>(kept), Arena::alignment);
}

double ExpertPool::Needs::load_in(int64_t bytes) const {
  return static_cast<double>(bytes - round_bytes) / pool_margin / static_cast<double>(kept_bytes);
}

ExpertPool::ExpertPool(Device& device, int64_t bytes)
    : is_dry_(device.dry()),
      memory_(device.compute().allocate(DType::u8, 1, bytes)),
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

void ExpertPool::serve(int64_t round_bytes, double worst_load) {
  needs_.round_bytes = std::max(needs_.round_bytes, round_bytes);
  needs_.worst_load = std::max(needs_.worst_load, worst_load);
}

int64_t ExpertPool::free_bytes() const {
  if (is_dry_) return std::numeric_limits<int64_t>::max() / 2;
  const double usable = static_cast<double>(memory_.bytes() - needs_.round_bytes) / pool_margin;
  return static_cast<int64_t>(usable) - arena_.live_bytes();
}

void ExpertPool::will_keep(int64_t bytes) {
  needs_.kept_bytes = std::max(needs_.kept_bytes, arena_.live_bytes() + bytes);
}

Arena::Slab ExpertPool::next_slab(int64_t bytes) {
  if (arena_.slab_count() == 0) return {memory_.data, [](void*) {}};
  if (spill_.slab_count() == 0) {
    fmt::print(stderr,
               "warning: a buffer of a rank's experts found no gap in their {} of device memory, "
               "and spills to host memory, which is slow. These would help: a smaller "
               "train.micro-batch; memory.recompute; a higher memory.limit or moe.balance-loss\n",
               format_bytes(memory_.bytes()));
  }
  return slab_in(spill_, bytes);
}

}  // namespace weft
