// Runs the fastest attention that supports a call: weft's Hopper kernel, cuDNN, or blocked GEMMs.
#include "kernels/runtime/attender.h"

#include <future>
#include <limits>
#include <map>

#include "kernels/cuda/fused_attention.h"
#include "kernels/cuda_check.h"
#include "kernels/elementwise.h"
#include "kernels/gpu_sheets.h"
#include "kernels/runtime/blocked_attention.h"
#include "kernels/runtime/segment_batches.h"
#include "kernels/runtime/state.h"
#include "kernels/warnings.h"

namespace weft::kernels {
namespace {

using cuda::AttentionShape;
using cuda::FusedAttention;

AttentionCall forward_of(AttentionCall call) {
  call.d_out = {};
  call.d_in = {};
  return call;
}

/// Predicts the backward call, assuming that gradients have the strides of their values.
AttentionCall backward_of(AttentionCall call) {
  call.d_out = call.out;
  call.d_in = call.in;
  return call;
}

uint64_t stirred(uint64_t seed, int64_t part) {
  constexpr uint64_t golden_ratio = 0x9e3779b97f4a7c15;
  return (seed ^ (seed >> 29)) * golden_ratio + static_cast<uint64_t>(part);
}

uint64_t seed_of(const Dropout& dropout) {
  return stirred(stirred(dropout.seed, dropout.step), dropout.site);
}

hopper::Mask mask_of(const Attention& attention) {
  const std::span<const int32_t> starts = attention.host_segment_starts;
  int64_t longest = starts.empty() ? attention.length : 0;
  for (size_t end = 1; end < starts.size(); ++end)
    longest = std::max<int64_t>(longest, starts[end] - starts[end - 1]);
  if (attention.causal && attention.window > 0) longest = std::min(longest, attention.window);
  // A larger window than any position changes nothing, and would overflow.
  constexpr int64_t widest_window = 1 << 30;
  return {.causal = attention.causal,
          .window = narrow(std::min(attention.window, widest_window)),
          .query_offset = narrow(attention.query_offset),
          .key_offset = narrow(attention.key_offset),
          .segments = narrow(std::ssize(starts) - 1),
          .segment_starts = attention.segment_starts.as<int>(),
          .longest = narrow(std::min(longest, attention.length))};
}

class CudaAttender : public Attender, AttentionSteps {
 public:
  explicit CudaAttender(Device& device)
      : device_(device),
        stream_(device.compute()),
        seeds_(device.state().backend->allocate(Space::device, sizeof(Seeds))) {}

  void attend(const AttentionCall& call, const Tensor& workspace) override {
    if (suits_own_kernel(call)) return run_own_kernel(call, workspace);
    if (call.attention.segment_starts && suits_cudnn(call)) return run_in_batches(call, workspace);
    if (const FusedAttention* fused = choose(call)) return run(*fused, call, workspace);
    const Blocking blocking = gpu_blocking(call, workspace.bytes());
    for (int64_t sample = 0; sample < call.attention.samples; ++sample) {
      for (int64_t head = 0; head < call.attention.kv_heads; head += blocking.kv_heads) {
        attend_in_blocks(*this, call, blocking, sample, head, static_cast<float*>(workspace.data));
      }
    }
  }

 private:
  using Kernel = std::shared_future<std::unique_ptr<FusedAttention>>;

  struct alignas(16) Seeds {
    uint64_t seed = 0;
    alignas(16) uint64_t offset = 0;
  };

  bool suits_own_kernel(const AttentionCall& call) const {
    return is_hopper(device_.state().backend->capability()) &&
           suits_hopper(call, device_.options().deterministic);
  }

  void run_own_kernel(const AttentionCall& call, const Tensor& workspace) const {
    const Attention& attention = call.attention;
    const hopper::Request request = hopper_request(call, device_.options().deterministic);
    const auto rows = [](const Tensor& tensor) { return hopper::Rows{tensor.data, tensor.stride}; };
    const hopper::Attention own{.fp16 = call.out.dtype == DType::fp16,
                                .samples = narrow(attention.samples),
                                .length = narrow(attention.length),
                                .heads = narrow(attention.heads),
                                .kv_heads = narrow(attention.kv_heads),
                                .head_size = narrow(attention.head_size),
                                .scale = attention.scale,
                                .banded = request.banded(),
                                .deterministic = request.deterministic,
                                .mask = mask_of(attention),
                                .dropout = {.rate = attention.dropout.rate,
                                            .seed = seed_of(attention.dropout),
                                            .first_sample = attention.first_sample,
                                            .first_head = narrow(attention.first_head),
                                            .segment_samples = attention.segment_numbers.as<int>()},
                                .q = rows(call.in.q),
                                .k = rows(call.in.k),
                                .v = rows(call.in.v),
                                .out = rows(call.out),
                                .d_q = rows(call.d_in.q),
                                .d_k = rows(call.d_in.k),
                                .d_v = rows(call.d_in.v),
                                .d_out = rows(call.d_out),
                                .log_sums = call.log_sums.as<float>(),
                                .workspace = workspace.data,
                                .multiprocessors = device_.state().backend->multiprocessors(),
                                .stream = stream_.native()};
    const char* fault =
        call.backward() ? hopper::attention_backward(own) : hopper::attention_forward(own);
    if (fault != nullptr) fail("CUDA could not run attention: {}", fault);
  }

  void run_in_batches(const AttentionCall& pack, const Tensor& workspace) {
    for (SegmentBatch& batch : segment_batches(pack, workspace.data)) {
      Attention& padded = batch.padded.attention;
      // The number of the first segment tells this batch's dropout from every other's.
      if (padded.segment_numbers) {
        padded.segment_numbers = padded.segment_numbers.col_range(batch.segments[0], 1);
      } else {
        padded.first_sample += batch.segments[0];
      }
      cuda::copy_segments(copies_of(pack, batch, /*inputs=*/true), stream_.native());
      attend(batch.padded, workspace.col_range(batch.bytes, workspace.cols - batch.bytes));
      cuda::copy_segments(copies_of(pack, batch, /*inputs=*/false), stream_.native());
    }
    cuda::check(cudaGetLastError(), "copy a pack's segments");

    const int64_t end = std::min<int64_t>(pack.attention.host_segment_starts.back(), pack.out.rows);
    const int64_t padding = pack.out.rows - end;
    if (pack.backward()) {
      for (const Tensor& gradient : {pack.d_in.q, pack.d_in.k, pack.d_in.v})
        clear(gradient.row_range(end, padding));
      return;
    }
    clear(pack.out.row_range(end, padding));
    fill(stream_, -std::numeric_limits<float>::infinity(),
         pack.log_sums.reshaped(pack.attention.heads, pack.out.rows).col_range(end, padding));
  }

  /// Returns null, and logs why, if the call must use blocked attention.
  const FusedAttention* choose(const AttentionCall& call) {
    const bool drops = call.attention.dropout.rate > 0;
    const AttentionCall forward = forward_of(call);
    if (!suits_cudnn(call)) {
      expect(!drops || !suits_cudnn(forward),
             "attention's gradients to be aligned as its inputs are");
      // The start-up summary names the reasons that hold for the whole run.
      if (call.attention.length == 1 || !why_never_fused(call.attention, call.out.dtype).empty()) {
        return nullptr;
      }
      return warn_of_slow_path("cuDNN needs aligned rows, and no offsets between queries and keys");
    }
    // Requesting both passes now lets them compile in parallel.
    const AttentionCall backward = backward_of(call);
    for (const AttentionCall& pass : {forward, backward}) {
      if (!suits_own_kernel(pass)) kernel_for(pass);
    }
    // The two methods draw different masks, so with dropout both passes must take the same one.
    for (const AttentionCall& pass : {drops ? forward : call, drops ? backward : call}) {
      const std::optional<std::string>& refusal = kernel_for(pass).get()->refusal();
      if (!refusal) continue;
      return warn_of_slow_path(fmt::format(
          "cuDNN refuses its {} pass with a head size of {}: {:.300}",
          pass.backward() ? "backward" : "forward", call.attention.head_size, *refusal));
    }
    return kernel_for(call).get().get();
  }

  std::nullptr_t warn_of_slow_path(std::string_view reason) {
    warn_once(device_, fmt::format("attention takes a slow path, because {}", reason));
    return nullptr;
  }

  const Kernel& kernel_for(const AttentionCall& call) {
    const AttentionShape shape = shape_of(call);
    Kernel& kernel = kernels_[shape];
    if (kernel.valid()) return kernel;
    const int gpu = device_.state().backend->gpu_number();
    return kernel = std::async(std::launch::async, [shape, gpu, stream = stream_.native()] {
             cuda::check(cudaSetDevice(gpu), "open this rank's GPU");
             return FusedAttention::compile(shape, stream);
           });
  }

  AttentionShape shape_of(const AttentionCall& call) const {
    const Attention& attention = call.attention;
    return {
        .dtype = call.out.dtype,
        .samples = attention.samples,
        .length = attention.length,
        .heads = attention.heads,
        .kv_heads = attention.kv_heads,
        .head_size = attention.head_size,
        .value_size = attention.value_size(),
        .window = attention.window < attention.length ? attention.window : 0,
        .scale = attention.scale,
        .dropout_rate = attention.dropout.rate,
        .causal = attention.causal,
        .padded = static_cast<bool>(attention.lengths),
        .backward = call.backward(),
        .deterministic = device_.options().deterministic,
        .strides = {call.in.q.stride, call.in.k.stride, call.in.v.stride, call.out.stride,
                    call.d_in.q.stride, call.d_in.k.stride, call.d_in.v.stride, call.d_out.stride}};
  }

  void run(const FusedAttention& fused, const AttentionCall& call, const Tensor& workspace) {
    const Attention& attention = call.attention;
    // If cuDNN needs more workspace than was planned, it comes from the reserve for libraries.
    Buffer larger;
    if (fused.workspace_bytes() > workspace.bytes()) {
      warn_once(
          device_,
          fmt::format("cuDNN's attention takes a workspace of {} MiB, where {} MiB were planned",
                      fused.workspace_bytes() >> 20, workspace.bytes() >> 20));
      larger = stream_.allocate(DType::u8, 1, fused.workspace_bytes());
    }
    FusedAttention::Addresses addresses{
        call.in.q.data,     call.in.k.data,         call.in.v.data,        call.out.data,
        call.d_in.q.data,   call.d_in.k.data,       call.d_in.v.data,      call.d_out.data,
        call.log_sums.data, attention.lengths.data, attention.lengths.data};
    if (attention.dropout.rate > 0) {
      // CUDA copies a small unpinned source before it returns, so a local variable is safe.
      // cuDNN numbers its draws only within one call, so the seed must identify the call.
      const Seeds seeds{.seed = stirred(stirred(seed_of(attention.dropout), attention.first_sample),
                                        attention.first_head)};
      auto* on_device = static_cast<Seeds*>(seeds_.get());
      cuda::check(cudaMemcpyAsync(on_device, &seeds, sizeof seeds, cudaMemcpyHostToDevice,
                                  static_cast<cudaStream_t>(stream_.native())),
                  "send a seed");
      if (attention.segment_numbers) {
        // The number replaces the seed's upper half, since the first head is only in the lower.
        cuda::check(
            cudaMemcpyAsync(static_cast<int32_t*>(seeds_.get()) + 1, attention.segment_numbers.data,
                            sizeof(int32_t), cudaMemcpyDeviceToDevice,
                            static_cast<cudaStream_t>(stream_.native())),
            "copy a sample's number into a seed");
      }
      addresses[AttentionShape::seed] = &on_device->seed;
      addresses[AttentionShape::offset] = &on_device->offset;
    }
    fused.run(addresses, larger ? larger.data : workspace.data);
    // cuDNN leaves the rows of padding undefined.
    if (!attention.lengths) return;
    if (!call.backward()) return clear_padding(stream_, attention, call.out);
    for (const Tensor& gradient : {call.d_in.q, call.d_in.k, call.d_in.v}) {
      clear_padding(stream_, attention, gradient);
    }
  }

  void clear(const Tensor& matrix) override { fill(stream_, 0, matrix); }
  void convert(const Tensor& from, const Tensor& to) override { copy(stream_, from, to); }
  void multiply(const Gemm& product, const Batch& batch) override {
    device_.state().multiplier->multiply(product, batch);
  }
  void softmax(const Attention& attention, const ScoreBlock& block) override {
    attention_softmax(stream_, attention, block);
  }

  Device& device_;
  Stream& stream_;
  Arena::Slab seeds_;
  std::map<AttentionShape, Kernel> kernels_;
};

}  // namespace

std::unique_ptr<Attender> open_attender(Device& device) {
  return std::make_unique<CudaAttender>(device);
}

}  // namespace weft::kernels
