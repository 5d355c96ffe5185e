#include "checkpoint/tiling.h"

#include "checkpoint/checksum.h"

namespace weft::checkpoint {
namespace {

/// The hash has 48 bits, so that sums of signatures do not overflow.
int64_t corner_hash(int64_t row, int64_t col) {
  uint64_t hash = 0;
  for (const uint64_t coordinate : {row, col, row}) {
    hash = (hash + coordinate + 1) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 29;
  }
  return static_cast<int64_t>(hash >> 16);
}

/// The corners of adjacent boxes cancel, so the signatures of boxes that tile a tensor add up to
/// the signature of the whole tensor. A gap or an overlap leaves some corners uncancelled, even
/// when the areas add up.
int64_t signature_of(const Box& box) {
  const int64_t bottom = box.row + box.rows;
  const int64_t right = box.col + box.cols;
  return corner_hash(box.row, box.col) - corner_hash(box.row, right) -
         corner_hash(bottom, box.col) + corner_hash(bottom, right);
}

}  // namespace

void check_same_layout(World& world, const StreamLayout& layout) {
  std::string listing = std::to_string(layout.shards().length);
  for (const NamedTensor& tensor : layout.tensors()) {
    listing += fmt::format(" {} {} {}", tensor.name, tensor.rows(), tensor.cols());
  }
  const std::string digest = std::to_string(checksum(listing));
  if (world.any(world.broadcast(digest) != digest)) {
    throw AgreedError(ExitCode::failed, "internal error: the ranks list different tensors");
  }
}

void check_tiling(World& world, const StreamLayout& layout, const std::vector<Segment>& segments) {
  const std::vector<NamedTensor>& tensors = layout.tensors();
  std::vector<int64_t> signatures(tensors.size());
  world.agree([&] {
    for (const Segment& segment : segments) {
      const size_t place = layout.find(segment.tensor.name, segment.box, segment.values);
      expect(segment.tensor == tensors[place], "a segment's tensor to have its listed shape");
      signatures[place] += signature_of(segment.box);
    }
  });
  world.sum(signatures);
  for (size_t place = 0; place < tensors.size(); ++place) {
    const NamedTensor& tensor = tensors[place];
    if (signatures[place] == signature_of({0, 0, tensor.rows(), tensor.cols()})) continue;
    throw AgreedError(
        ExitCode::failed,
        fmt::format("internal error: the ranks do not hold {} exactly once", tensor.name));
  }
}

}  // namespace weft::checkpoint
