#include "memory/chunk.h"

#include <algorithm>

#include "kernels/elementwise.h"

namespace weft {

using Role = Stream::Role;

Chunk::Chunk(ChunkSpec spec, const ChunkOptions& options, Space space, Device& device,
             Network& network, const Mesh& mesh)
    : spec_(std::move(spec)),
      reduce_dtype_(options.memory.reduce_dtype),
      space_(space),
      device_(device),
      dtype_(spec_.traits().stays_fp32 ? DType::fp32 : options.dtype) {
  const auto groups = split_replicas(options.memory, mesh, spec_.traits().replication);
  shard_ranks_ = &network.connect(groups.shards);
  copy_ranks_ = &network.connect(groups.copies);
  const int shards = shard_ranks_->size();
  const int count = shards * copy_ranks_->size();
  const int zero = options.memory.zero;
  held_size_ = spec_.size / shards;
  held_first_ = held_size_ * shard_ranks_->rank();
  owned_size_ = spec_.size / count;
  owned_first_ = held_first_ + owned_size_ * copy_ranks_->rank();

  const bool on_device = space == Space::device;
  const bool stays_whole = spec_.shared || (on_device && shards == 1);
  weights_are_resident_ = zero < 3 || stays_whole;
  gradient_is_resident_ = spec_.rule != nullptr && (zero < 2 || stays_whole);

  Stream& compute = device.compute();
  if (weights_are_resident_) whole_weights_ = compute.allocate(dtype_, 1, spec_.size);
  weights_ = weights_are_resident_ && on_device ? held(whole_weights_)
                                                : allocate_shard(dtype_, &StateBytes::weights);
  master_ = weights_;
  if (spec_.rule == nullptr) return;

  if (gradient_is_resident_) whole_gradient_ = compute.allocate(DType::fp32, 1, spec_.size);
  gradient_ = gradient_is_resident_ && on_device
                  ? held(whole_gradient_)
                  : allocate_shard(DType::fp32, &StateBytes::gradients);
  if (dtype_ != DType::fp32) master_ = allocate_shard(DType::fp32, &StateBytes::optimizer);
  for (const StateSpec& state : spec_.rule->state) {
    state_.push_back(allocate_shard(state.dtype, &StateBytes::optimizer));
  }
  if (spec_.rule->transform && !on_device) {
    // The update overwrites the rounded weights, so 16-bit ones can hold the direction until then.
    host_direction_ = dtype_ == DType::fp32
                          ? allocate_shard(DType::bf16, &StateBytes::optimizer)
                          : Tensor::over(weights_.data, DType::bf16, 1, held_size_);
  }
  if (spec_.rule->needs_segments) list_segments(options.seed);
  clear_gradient();
}

Tensor Chunk::allocate_shard(DType dtype, int64_t StateBytes::*category) {
  storage_.push_back(device_.arena(space_).allocate(dtype, 1, held_size_));
  storage_bytes_.*category += storage_.back().bytes();
  return storage_.back();
}

void Chunk::count_bytes(StateBytes& device, StateBytes& host) const {
  StateBytes& shards = space_ == Space::device ? device : host;
  shards.weights += storage_bytes_.weights;
  shards.gradients += storage_bytes_.gradients;
  shards.optimizer += storage_bytes_.optimizer;
  if (weights_are_resident_) device.weights += whole_weights_.bytes();
  if (gradient_is_resident_) device.gradients += whole_gradient_.bytes();
}

void Chunk::bind(Tensor Parameter::*member, const Tensor& whole) const {
  for (const auto& [parameter, offset] : spec_.slots) {
    const ParameterSpec& spec = parameter->spec;
    parameter->*member =
        whole ? whole.col_range(offset, spec.size()).reshaped(spec.rows, spec.cols) : Tensor{};
  }
}

void Chunk::stage_weights() {
  if (weights_are_resident_ && space_ == Space::device) return;  // The shard is already in place.
  Stream& upload = device_.stream(Role::upload);
  upload.wait(device_.compute());
  upload.transfer(weights_, held(whole_weights_));
  weights_ready_ = upload.record();
}

void Chunk::publish_weights() {
  for (const auto& [parameter, offset] : spec_.slots) ++parameter->version;
  if (weights_are_resident_) stage_weights();
}

void Chunk::gather_weights() {
  if (held_size_ == spec_.size) return;
  Stream& state = device_.stream(Role::state);
  state.wait(device_.compute());
  state.wait(weights_ready_);
  shard_ranks_->all_gather(state, held(whole_weights_), whole_weights_);
  weights_ready_ = state.record();
}

void Chunk::prefetch() {
  if (whole_weights_) return;
  whole_weights_ = device_.compute().allocate(dtype_, 1, spec_.size);
  stage_weights();
  gather_weights();
}

void Chunk::acquire_weights() {
  prefetch();
  device_.compute().wait(std::exchange(weights_ready_, {}));
  bind(&Parameter::value, whole_weights_);
}

void Chunk::evict() {
  if (weights_are_resident_) return;
  whole_weights_ = {};
  bind(&Parameter::value, {});
}

void Chunk::acquire_gradient() {
  if (spec_.rule == nullptr) return;
  if (!whole_gradient_) {
    Stream& compute = device_.compute();
    whole_gradient_ = compute.allocate(DType::fp32, 1, spec_.size);
    int64_t ready = 0;
    for (const ChunkSlot& slot : spec_.slots) {
      if (!slot.parameter->gemm_sets_gradient) continue;
      kernels::fill(compute, 0, whole_gradient_.col_range(ready, slot.offset - ready));
      slot.parameter->gradient_is_unset = true;
      ready = slot.offset + slot.parameter->spec.size();
    }
    kernels::fill(compute, 0, whole_gradient_.col_range(ready, spec_.size - ready));
  }
  bind(&Parameter::gradient, whole_gradient_);
}

Buffer Chunk::upload_earlier_sum() {
  Stream& upload = device_.stream(Role::upload);
  Buffer sum = device_.compute().allocate(DType::fp32, 1, held_size_);
  upload.wait(device_.compute());
  upload.wait(downloaded_);
  upload.transfer(gradient_, sum);
  return sum;
}

Reduction Chunk::start_reduction(bool last) {
  Stream& compute = device_.compute();
  Stream& state = device_.stream(Role::state);
  Stream& upload = device_.stream(Role::upload);
  Reduction reduction{.last = last};
  Tensor communicated = whole_gradient_;
  if (!gradient_is_resident_) reduction.transient = std::move(whole_gradient_);
  for (const ChunkSlot& slot : spec_.slots) {
    if (!std::exchange(slot.parameter->gradient_is_unset, false)) continue;
    kernels::fill(compute, 0, slot.parameter->gradient);
  }
  bind(&Parameter::gradient, {});

  // The copy ranks sum their shards only once a step, so the earlier micro-batches have to join the
  // last one before it is communicated.
  const bool sums_copies = last && copy_ranks_->size() > 1;
  if (sums_copies && std::exchange(has_sum_, false)) {
    const Buffer uploaded = space_ == Space::host ? upload_earlier_sum() : Buffer();
    if (uploaded) compute.wait(upload);
    kernels::add(compute, uploaded ? Tensor(uploaded) : gradient_, held(communicated));
  }
  if (shard_ranks_->size() > 1 || sums_copies) {
    if (reduce_dtype_ != DType::fp32) {
      reduction.narrowed = compute.allocate(reduce_dtype_, 1, spec_.size);
      kernels::copy(compute, communicated, reduction.narrowed);
      communicated = reduction.narrowed;
    }
    state.wait(compute);
    shard_ranks_->reduce_scatter(state, communicated, held(communicated));
    if (sums_copies) copy_ranks_->all_reduce(state, held(communicated));
    reduction.done = state.record();
  }
  if (has_sum_ && space_ == Space::host) {
    reduction.earlier_sum = upload_earlier_sum();
    state.wait(upload);
    reduction.done = state.record();
  }
  return reduction;
}

void Chunk::finish_reduction(Reduction& reduction, const Tensor& squares) {
  Stream& compute = device_.compute();
  compute.wait(std::exchange(reduction.done, {}));
  Tensor sum = held(gradient_is_resident_ ? whole_gradient_ : reduction.transient);
  if (reduction.narrowed) kernels::copy(compute, held(reduction.narrowed), sum);
  if (reduction.earlier_sum) kernels::add(compute, reduction.earlier_sum, sum);
  reduction.narrowed = {};
  reduction.earlier_sum = {};

  if (space_ == Space::host) {
    Stream& download = device_.stream(Role::download);
    download.wait(compute);
    download.transfer(sum, gradient_);
    reduction.done = downloaded_ = download.record();
  } else if (!gradient_is_resident_) {
    (has_sum_ ? kernels::add : kernels::copy)(compute, sum, gradient_);
    sum = gradient_;
    reduction.transient = {};
  }
  if (reduction.last) kernels::add_sum_of_squares(compute, owned(sum), squares);
  has_sum_ = !reduction.last;
}

void Chunk::clear_gradient() {
  if (!gradient_is_resident_) return;
  device_.compute().wait(downloaded_);
  kernels::fill(device_.compute(), 0, whole_gradient_);
}

void Chunk::share_weights() {
  if (weights_are_resident_) gather_weights();
}

Tensor Chunk::shard_of(std::string_view field) const {
  if (field == Field::master) return master_;
  if (field == Field::gradient) return gradient_;
  for (size_t index = 0; index < state_.size(); ++index) {
    if (spec_.rule->state[index].name == field) return state_[index];
  }
  return {};
}

void Chunk::visit_segments(int64_t first, const Tensor& values, Space space,
                           const SegmentVisitor& visitor) const {
  for (const auto& [parameter, offset] : spec_.slots) {
    const int64_t begin = std::max(first, offset);
    const int64_t end = std::min(first + values.cols, offset + parameter->spec.size());
    if (begin >= end) continue;
    for (Segment& segment : segments_of(parameter->spec, begin - offset,
                                        values.col_range(begin - first, end - begin), space)) {
      visitor(parameter->spec, std::move(segment));
    }
  }
}

void Chunk::store(const Tensor& values, const Tensor& shard) {
  Stream& compute = device_.compute();
  if (space_ == Space::device) return kernels::copy(compute, values, shard);
  if (shard.dtype == DType::fp32) return compute.transfer(values, shard);
  const Buffer rounded = compute.allocate(shard.dtype, 1, held_size_);
  kernels::copy(compute, values, rounded);
  compute.transfer(rounded, shard);
}

void Chunk::fill(std::string_view field, const SegmentFiller& filler) {
  const Tensor shard = shard_of(field);
  if (!shard) return;
  // Values are always produced in fp32 on the device, so that offloading cannot change them.
  Stream& compute = device_.compute();
  Buffer staging;
  if (shard.dtype != DType::fp32 || space_ == Space::host) {
    staging = compute.allocate(DType::fp32, 1, held_size_);
  }
  const Tensor values = staging ? staging : shard;
  kernels::fill(compute, 0, values);
  if (filler) visit_segments(held_first_, values, Space::device, filler);
  if (staging) store(values, shard);
  if (field != Field::master) return;
  if (weights_.dtype != master_.dtype) store(values, weights_);
  publish_weights();
}

void Chunk::add_to_weights(const SegmentFiller& filler) {
  expect(spec_.rule == nullptr && dtype_ == DType::fp32, "a chunk of fp32 buffers");
  Stream& compute = device_.compute();
  const Buffer sum = compute.allocate(DType::fp32, 1, held_size_);
  const Buffer before = compute.allocate(DType::fp32, 1, held_size_);
  kernels::fill(compute, 0, sum);
  visit_segments(held_first_, sum, Space::device, filler);
  compute.transfer(weights_, before);
  kernels::add(compute, before, sum);
  store(sum, weights_);
  publish_weights();
}

std::vector<Segment> Chunk::owned_segments(std::string_view field) const {
  const Tensor shard = shard_of(field);
  if (!shard) return {};
  std::vector<Segment> segments;
  visit_segments(owned_first_, owned(shard), space_,
                 [&](const ParameterSpec&, Segment part) { segments.push_back(std::move(part)); });
  return segments;
}

}  // namespace weft
