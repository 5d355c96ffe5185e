#include "kernels/arena.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace weft {
namespace {

// When the arena grows beyond its reservation, it adds at least this much, so that small requests
// share a slab.
constexpr int64_t least_slab_bytes = int64_t{16} << 20;
constexpr int64_t counting_bytes = int64_t{1} << 60;

/// Maps each buffer's offset in a slab to its size. A gap is stored in the same map, keyed by the
/// negated offset of the buffer after it. Gaps therefore sort first, and a search visits only the
/// few gaps rather than thousands of buffers.
using Extents = std::map<int64_t, int64_t>;

/// Allocates from the smallest gap that fits (the lowest, if several tie), or else after the last
/// buffer. The slab's capacity never affects the offset, so a dry run predicts it.
std::optional<int64_t> take_room(Extents& extents, int64_t capacity, int64_t bytes) {
  auto best = extents.end();
  for (auto gap = extents.lower_bound(0); gap != extents.begin();) {
    --gap;
    if (gap->second >= bytes && (best == extents.end() || gap->second < best->second)) best = gap;
    if (gap->second == bytes) break;
  }
  int64_t offset = extents.empty() ? 0 : extents.rbegin()->first + extents.rbegin()->second;
  if (best != extents.end()) {
    offset = -best->first - best->second;
    best->second -= bytes;
    if (best->second == 0) extents.erase(best);
  } else if (offset + bytes > capacity) {
    return std::nullopt;
  }
  extents.emplace(offset, bytes);
  return offset;
}

/// Frees the buffer at `offset` and returns its size. The buffer's map node is reused for the gap,
/// so that freeing never allocates.
int64_t give_back(Extents& extents, int64_t offset) {
  const auto buffer = extents.find(offset);
  const auto next = std::next(buffer);
  auto entry = extents.extract(buffer);
  const int64_t bytes = entry.mapped();
  if (const auto before = extents.extract(-offset)) entry.mapped() += before.mapped();
  if (next == extents.end()) return bytes;
  entry.key() = -next->first;
  const auto after = extents.insert(std::move(entry));
  if (!after.inserted) after.position->second += after.node.mapped();
  return bytes;
}

}  // namespace

Buffer::Buffer(Buffer&& other) noexcept { *this = std::move(other); }

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  if (this == &other) return *this;
  if (arena_ != nullptr) arena_->release(data);
  arena_ = std::exchange(other.arena_, nullptr);
  static_cast<Tensor&>(*this) = std::exchange(static_cast<Tensor&>(other), Tensor{});
  return *this;
}

Buffer::~Buffer() {
  if (arena_ != nullptr) arena_->release(data);
}

Arena::Arena(SlabSource source) : source_(std::move(source)) { reserve(0); }

void Arena::reserve(int64_t bytes) {
  expect(live_bytes_ == 0, "an empty arena");
  regions_.clear();
  if (!source_) {
    regions_.push_back({.base = reinterpret_cast<std::byte*>(alignment), .bytes = counting_bytes});
  } else if (bytes > 0) {
    add_slab(bytes);
  }
}

void Arena::add_slab(int64_t bytes) {
  Slab slab = source_(bytes);
  auto* base = static_cast<std::byte*>(slab.get());
  regions_.push_back({.slab = std::move(slab), .base = base, .bytes = bytes});
}

Buffer Arena::allocate(DType dtype, int64_t rows, int64_t cols) {
  const int64_t bytes = round_up(std::max<int64_t>(rows * cols * size_of(dtype), 1), alignment);
  for (size_t index = 0;; ++index) {
    if (index == regions_.size()) {
      if (!source_) refuse("a tensor of {} x {} elements fits no machine", rows, cols);
      add_slab(std::max(bytes, least_slab_bytes));
    }
    Region& region = regions_[index];
    const std::optional<int64_t> offset = take_room(region.taken, region.bytes, bytes);
    if (!offset) continue;
    region.high_water = std::max(region.high_water, *offset + bytes);
    live_bytes_ += bytes;
    Buffer buffer;
    static_cast<Tensor&>(buffer) = Tensor::over(region.base + *offset, dtype, rows, cols);
    buffer.arena_ = this;
    return buffer;
  }
}

void Arena::release(void* data) noexcept {
  auto* address = static_cast<std::byte*>(data);
  for (Region& region : regions_) {
    if (address < region.base || address - region.base >= region.bytes) continue;
    live_bytes_ -= give_back(region.taken, address - region.base);
    return;
  }
}

int64_t Arena::peak_bytes() const {
  int64_t total = 0;
  for (const Region& region : regions_) total += region.high_water;
  return total;
}

}  // namespace weft
