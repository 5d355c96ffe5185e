#include "checkpoint/layout.h"

#include "checkpoint/options.h"

namespace weft::checkpoint {

StreamLayout::StreamLayout(std::vector<NamedTensor> tensors, int64_t shard_values,
                           int64_t block_values)
    : tensors_(std::move(tensors)) {
  int64_t total = 0;
  places_.reserve(tensors_.size());
  for (const NamedTensor& tensor : tensors_) {
    expect(places_.emplace(tensor.name, firsts_.size()).second, "each tensor to be listed once");
    firsts_.push_back(total);
    total += tensor.size();
  }
  const int64_t longest = std::max<int64_t>(total, 1);
  shards_ = {total, std::min(shard_values, longest)};
  blocks_ = {total, std::min(block_values, longest)};
}

size_t StreamLayout::find(const std::string& name, const Box& box, const Tensor& values) const {
  const auto place = places_.find(name);
  if (place == places_.end()) fail("the checkpoint has no tensor {}", name);
  const NamedTensor& tensor = tensors_[place->second];
  expect(box.row >= 0 && box.rows >= 0 && box.row + box.rows <= tensor.rows() && box.col >= 0 &&
             box.cols >= 0 && box.col + box.cols <= tensor.cols(),
         "a box inside its tensor");
  expect(box.size() == 0 || (values.rows == box.rows && values.cols == box.cols),
         "values in the shape of their box");
  return place->second;
}

const NamedTensor& StreamLayout::tensor_at(int64_t value) const {
  return tensors_[std::upper_bound(firsts_.begin(), firsts_.end(), value) - firsts_.begin() - 1];
}

StreamLayout layout_for(std::vector<NamedTensor> tensors, int64_t shard_bytes) {
  constexpr int64_t most_block_values = int64_t{1} << 20;
  expect(shard_bytes >= CheckpointOptions::least_shard_bytes, "room in a shard");
  const int64_t room = (shard_bytes - shard_header_room) / value_bytes;
  const int64_t blocks = divide_up(room, most_block_values);
  return {std::move(tensors), room / blocks * blocks, room / blocks};
}

}  // namespace weft::checkpoint
