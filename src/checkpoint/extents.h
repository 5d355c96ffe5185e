// Decides which rank writes which bytes of the shard files.
//
// An NFS client writes whole pages, so two nodes that write parts of one page undo each other's
// work. Each shard file is therefore divided into extents at multiples of the largest page size,
// and each extent has one writing rank. The first page holds the HDF5 header, which rank 0 writes,
// so that page is an extent of its own and belongs to rank 0. The other extents are split evenly,
// and each rank's are consecutive.
#pragma once

#include "checkpoint/index.h"

namespace weft::checkpoint {

constexpr int64_t largest_page_bytes = int64_t{64} << 10;
constexpr int64_t largest_extent_bytes = int64_t{4} << 20;

class Extents {
 public:
  /// `index` supplies the layout and the sizes of the headers, and must outlive this object.
  Extents(const Index& index, int ranks);

  /// The most values that an extent holds, in a stream of `total` values.
  static int64_t most_values(int64_t total, int ranks);

  /// Each rank writes at most one extent in each round.
  int64_t rounds() const;
  /// The values that `rank` writes in `round`. The range may be empty.
  Range of(int rank, int64_t round) const;

 private:
  Range values_between(int64_t shard, int64_t first_byte, int64_t end_byte) const;

  const Index& index_;
  int ranks_;
  int64_t shards_;
  int64_t bytes_;
  int64_t per_shard_ = 0;
  int64_t count_ = 0;
};

}  // namespace weft::checkpoint
