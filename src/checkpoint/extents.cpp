#include "checkpoint/extents.h"

#include <algorithm>

namespace weft::checkpoint {
namespace {

/// Small checkpoints get small extents, so that the buffers stay smaller than a rank's values.
int64_t extent_bytes(int64_t total, int ranks) {
  constexpr int64_t least_extents_per_rank = 4;
  const int64_t bytes = total * value_bytes / ranks / least_extents_per_rank;
  return std::clamp(round_up(bytes, largest_page_bytes), largest_page_bytes, largest_extent_bytes);
}

}  // namespace

Extents::Extents(const Index& index, int ranks)
    : index_(index),
      ranks_(ranks),
      shards_(index.layout.shards().count()),
      bytes_(extent_bytes(index.layout.shards().total, ranks)) {
  if (shards_ == 0) return;
  const auto extents_in = [&](int64_t shard) {
    const int64_t values = index.layout.shards().part(shard).count;
    return divide_up(shard_header_room + values * value_bytes, bytes_);
  };
  per_shard_ = extents_in(0);
  count_ = (shards_ - 1) * per_shard_ + extents_in(shards_ - 1);
}

int64_t Extents::most_values(int64_t total, int ranks) {
  return std::min(total, extent_bytes(total, ranks) / value_bytes);
}

int64_t Extents::rounds() const { return shards_ + divide_up(count_, ranks_); }

Range Extents::of(int rank, int64_t round) const {
  if (round < shards_) return rank == 0 ? values_between(round, 0, largest_page_bytes) : Range{};
  const int64_t extent = count_ * rank / ranks_ + round - shards_;
  if (extent >= count_ * (rank + 1) / ranks_) return {};
  const int64_t first_byte = extent % per_shard_ * bytes_;
  return values_between(extent / per_shard_, std::max(first_byte, largest_page_bytes),
                        first_byte + bytes_);
}

Range Extents::values_between(int64_t shard, int64_t first_byte, int64_t end_byte) const {
  const Range held = index_.layout.shards().part(shard);
  const auto values_before = [&](int64_t byte) {
    return std::clamp<int64_t>((byte - index_.headers.bytes[shard]) / value_bytes, 0, held.count);
  };
  return {held.first + values_before(first_byte),
          values_before(end_byte) - values_before(first_byte)};
}

}  // namespace weft::checkpoint
