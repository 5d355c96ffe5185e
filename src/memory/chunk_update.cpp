// The part of Chunk that runs an update rule on its shard.
#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include "base/hash.h"
#include "kernels/elementwise.h"
#include "kernels/update.h"
#include "memory/chunk.h"

namespace weft {

void Chunk::list_segments(uint64_t seed) {
  std::map<std::string_view, const FusedOutputs*> fused;
  for (const ChunkSlot& slot : spec_.slots) {
    for (const ParameterPart& part : slot.parameter->spec.parts)
      fused[part.tensor.name] = &part.fused;
  }
  visit_segments(held_first_, master_, space_, [&](const ParameterSpec&, const Segment& segment) {
    const MatrixBox matrix =
        find_matrix(segment.tensor, *fused.at(segment.tensor.name), segment.box);
    Digest key;
    key.add(static_cast<int64_t>(seed));
    key.add(segment.tensor.name);
    segments_.push_back({.offset = segment.values.as<float>() - master_.as<float>(),
                         .stride = segment.values.stride,
                         .box = segment.box,
                         .tensor_cols = segment.tensor.cols(),
                         .longer_side = std::max(matrix.rows, matrix.cols),
                         .random_key = key.value()});
  });
}

UpdateShard Chunk::update_shard() const {
  return {
      .device = device_,
      .space = space_,
      .decays = spec_.traits().decays(),
      .master = master_,
      .gradient = gradient_,
      .state = state_,
      .rounded = dtype_ == DType::fp32 ? Tensor{} : weights_,
      .clear_gradient = gradient_is_resident_ && space_ == Space::device &&
                        held_size_ == spec_.size && !is_set_by_gemms(),
      .checksums = checksums_,
      .segments = segments_,
  };
}

bool Chunk::is_set_by_gemms() const {
  return std::ranges::all_of(
      spec_.slots, [](const ChunkSlot& slot) { return slot.parameter->gemm_sets_gradient; });
}

void Chunk::reset_gradient() {
  if (!gradient_is_resident_ || !is_set_by_gemms()) return clear_gradient();
  device_.compute().wait(downloaded_);
  for (const ChunkSlot& slot : spec_.slots) slot.parameter->gradient_is_unset = true;
}

ChunkDirection Chunk::gather_direction(const UpdateStep& step) {
  Stream& compute = device_.compute();
  ChunkDirection direction{compute.allocate(DType::bf16, 1, spec_.size)};
  UpdateShard shard = update_shard();
  shard.direction = space_ == Space::host ? host_direction_ : held(direction.values);
  if (space_ == Space::host) device_.synchronize(downloaded_);
  if (squares_) add_squares(copy_owned(gradient_), of_gradient);
  spec_.rule->propose(step, shard);
  if (space_ == Space::host) compute.transfer(host_direction_, held(direction.values));
  if (shard_ranks_->size() > 1) {
    Stream& state = device_.stream(Stream::Role::state);
    state.wait(compute);
    shard_ranks_->all_gather(state, held(direction.values), direction.values);
    direction.ready = state.record();
  }
  if (!shard.clear_gradient) reset_gradient();
  return direction;
}

void Chunk::sum_direction(ChunkDirection& direction) {
  if (owned_size_ == spec_.size) return;
  Stream& state = device_.stream(Stream::Role::state);
  state.wait(device_.compute());
  shard_ranks_->reduce_scatter(state, direction.values, held(direction.values));
  copy_ranks_->all_reduce(state, held(direction.values));
  direction.ready = state.record();
}

void Chunk::update(const UpdateStep& step, const ChunkDirection& direction) {
  Stream& compute = device_.compute();
  UpdateShard shard = update_shard();
  if (direction.values) {
    compute.wait(direction.ready);
    shard.direction = held(direction.values);
    if (space_ == Space::host) {
      compute.transfer(std::exchange(shard.direction, host_direction_), host_direction_);
      compute.synchronize();
    }
  } else {
    if (space_ == Space::host) device_.synchronize(downloaded_);
    if (squares_) add_squares(copy_owned(gradient_), of_gradient);
  }
  const Buffer before = squares_ ? copy_owned(master_) : Buffer();
  spec_.rule->apply(step, shard);
  if (squares_) {
    const Buffer after = copy_owned(master_);
    add_squares(after, of_weights);
    // A step of SGD at the rate 1 subtracts.
    kernels::update(compute, {.rule = kernels::UpdateFormula::sgd, .lr = 1}, {before, after});
    add_squares(before, of_update);
  }
  publish_weights();
  if (!direction.values && !shard.clear_gradient) reset_gradient();
}

void Chunk::add_checksums() {
  const kernels::Update reading{.rule = kernels::UpdateFormula::checksum};
  const kernels::UpdateTensors tensors{.master = master_,
                                       .first_moment = state_.empty() ? Tensor{} : state_[0],
                                       .second_moment = state_.size() < 2 ? Tensor{} : state_[1],
                                       .checksums = checksums_};
  if (space_ == Space::host) return kernels::update_on_host(device_, reading, tensors);
  kernels::update(device_.compute(), reading, tensors);
}

Buffer Chunk::copy_owned(const Tensor& shard) const {
  Stream& compute = device_.compute();
  Buffer copy = compute.allocate(DType::fp32, 1, owned_size_);
  compute.transfer(owned(shard), copy);
  if (space_ == Space::host) compute.synchronize();  // The host is about to change the shard.
  return copy;
}

void Chunk::add_squares(const Tensor& owned_values, SquaresColumn column) const {
  for (int64_t row = 0; row < std::ssize(spec_.slots); ++row) {
    const ChunkSlot& slot = spec_.slots[row];
    const int64_t begin = std::max(slot.offset, owned_first_);
    const int64_t end =
        std::min(slot.offset + slot.parameter->spec.size(), owned_first_ + owned_size_);
    if (begin >= end) continue;
    kernels::add_sum_of_squares(device_.compute(),
                                owned_values.col_range(begin - owned_first_, end - begin),
                                squares_.row_range(row, 1).col_range(column, 1));
  }
}

}  // namespace weft
