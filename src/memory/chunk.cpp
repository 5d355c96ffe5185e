#include "memory/chunk.h"

#include <algorithm>

#include "kernels/elementwise.h"

namespace weft {

using Role = Stream::Role;

Chunk::Chunk(ChunkSpec spec, const ChunkOptions& options, Space space, Device& device,
             Communicator& replicas)
    : spec_(std::move(spec)),
      options_(options),
      space_(space),
      device_(device),
      replicas_(replicas),
      dtype_(spec_.traits().stays_fp32() ? DType::fp32 : options.dtype),
      owned_size_(spec_.size / replicas.size()),
      owned_first_(owned_size_ * replicas.rank()),
      held_size_(options.zero == 0 ? spec_.size : owned_size_),
      held_first_(options.zero == 0 ? 0 : owned_first_) {
  const bool on_device = space == Space::device;
  const bool shard_is_whole = on_device && replicas.size() == 1;
  weights_are_resident_ = options.zero < 3 || spec_.shared || shard_is_whole;
  gradient_is_resident_ = options.zero < 2 || spec_.shared || shard_is_whole;

  Stream& compute = device.compute();
  if (weights_are_resident_) whole_weights_ = compute.allocate(dtype_, 1, spec_.size);
  weights_ = weights_are_resident_ && on_device ? held(whole_weights_)
                                                : allocate_shard(dtype_, &StateBytes::weights);
  if (dtype_ == DType::fp32) master_ = weights_;
  if (!options.trains) return;

  if (gradient_is_resident_) whole_gradient_ = compute.allocate(DType::fp32, 1, spec_.size);
  gradient_ = gradient_is_resident_ && on_device
                  ? held(whole_gradient_)
                  : allocate_shard(DType::fp32, &StateBytes::gradients);
  if (!master_) master_ = allocate_shard(DType::fp32, &StateBytes::optimizer);
  if (options.moments > 0) first_moment_ = allocate_shard(DType::fp32, &StateBytes::optimizer);
  if (options.moments > 1) second_moment_ = allocate_shard(DType::fp32, &StateBytes::optimizer);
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
  const Tensor target = held(whole_weights_);
  if (target.data == weights_.data) return;
  Stream& upload = device_.stream(Role::upload);
  upload.wait(device_.compute());
  upload.transfer(weights_, target);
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
  replicas_.all_gather(state, held(whole_weights_), whole_weights_);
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
  if (!whole_gradient_) {
    whole_gradient_ = device_.compute().allocate(DType::fp32, 1, spec_.size);
    kernels::fill(device_.compute(), 0, whole_gradient_);
  }
  bind(&Parameter::gradient, whole_gradient_);
}

Reduction Chunk::start_reduction(bool last) {
  Stream& compute = device_.compute();
  Stream& state = device_.stream(Role::state);
  Reduction reduction{.last = last};
  Tensor communicated = whole_gradient_;
  if (!gradient_is_resident_) reduction.transient = std::move(whole_gradient_);
  bind(&Parameter::gradient, {});

  if (replicas_.size() > 1) {
    if (options_.reduce_dtype != DType::fp32) {
      reduction.narrowed = compute.allocate(options_.reduce_dtype, 1, spec_.size);
      kernels::copy(compute, communicated, reduction.narrowed);
      communicated = reduction.narrowed;
    }
    state.wait(compute);
    if (options_.zero == 0) {
      replicas_.all_reduce(state, communicated);
    } else {
      replicas_.reduce_scatter(state, communicated, held(communicated));
    }
    reduction.done = state.record();
  }
  if (has_sum_ && space_ == Space::host) {
    Stream& upload = device_.stream(Role::upload);
    reduction.earlier_sum = compute.allocate(DType::fp32, 1, held_size_);
    upload.wait(compute);
    upload.wait(downloaded_);
    upload.transfer(gradient_, reduction.earlier_sum);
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

void Chunk::update(kernels::Update rule) {
  if (!spec_.traits().decays()) rule.weight_decay = 0;
  const kernels::UpdateTensors tensors{
      .master = master_,
      .gradient = gradient_,
      .first_moment = first_moment_,
      .second_moment = second_moment_,
      .rounded = dtype_ == DType::fp32 ? Tensor{} : weights_,
      .clear_gradient = gradient_.data == whole_gradient_.data && held_size_ == spec_.size,
  };
  if (space_ == Space::device) {
    kernels::update(device_.compute(), rule, tensors);
  } else {
    device_.synchronize(downloaded_);
    kernels::update_on_host(device_, rule, tensors);
  }
  publish_weights();
  if (!tensors.clear_gradient) clear_gradient();
}

void Chunk::clear_gradient() {
  if (!gradient_is_resident_) return;
  device_.compute().wait(downloaded_);
  kernels::fill(device_.compute(), 0, whole_gradient_);
}

void Chunk::share_weights() {
  if (weights_are_resident_) gather_weights();
}

const Tensor& Chunk::shard_of(Field field) const {
  const Tensor* shards[] = {&master_, &gradient_, &first_moment_, &second_moment_};
  return *shards[static_cast<int>(field)];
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

void Chunk::fill(Field field, const SegmentFiller& filler) {
  // Values are made on the device wherever they rest, so that placement cannot change them.
  Stream& compute = device_.compute();
  const Tensor& shard = shard_of(field);
  Buffer staging;
  if (!shard || space_ == Space::host) staging = compute.allocate(DType::fp32, 1, held_size_);
  const Tensor values = staging ? staging : shard;
  kernels::fill(compute, 0, values);
  if (filler) visit_segments(held_first_, values, Space::device, filler);
  if (shard && staging) compute.transfer(staging, shard);
  if (field != Field::master) return;

  if (dtype_ != DType::fp32 && space_ == Space::device) {
    kernels::copy(compute, values, weights_);
  } else if (dtype_ != DType::fp32) {
    const Buffer rounded = compute.allocate(dtype_, 1, held_size_);
    kernels::copy(compute, values, rounded);
    compute.transfer(rounded, weights_);
  }
  publish_weights();
}

std::vector<Segment> Chunk::owned_segments(Field field) const {
  std::vector<Segment> segments;
  visit_segments(owned_first_, owned(shard_of(field)), space_,
                 [&](const ParameterSpec&, Segment part) { segments.push_back(std::move(part)); });
  return segments;
}

}  // namespace weft
