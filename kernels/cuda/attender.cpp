// Runs the fastest attention that supports a call: weft's Hopper kernel, cuDNN, or blocked GEMMs.
#include "kernels/runtime/attender.h"

#include <future>
#include <map>

#include "kernels/cuda/fused_attention.h"
#include "kernels/cuda_check.h"
#include "kernels/elementwise.h"
#include "kernels/gpu_sheets.h"
#include "kernels/hopper_attention.h"
#include "kernels/runtime/blocked_attention.h"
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

/// cuDNN numbers its random draws only within one call, so the seed must identify the call.
uint64_t seed_of(const Attention& attention) {
  const Dropout& dropout = attention.dropout;
  uint64_t seed = dropout.seed;
  for (const int64_t part :
       {dropout.step, int64_t{dropout.site}, attention.first_sample, attention.first_head}) {
    constexpr uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    seed = (seed ^ (seed >> 29)) * golden_ratio + static_cast<uint64_t>(part);
  }
  return seed;
}

class CudaAttender : public Attender, AttentionSteps {
 public:
  explicit CudaAttender(Device& device)
      : device_(device),
        stream_(device.compute()),
        seeds_(device.state().backend->allocate(Space::device, sizeof(Seeds))) {}

  void attend(const AttentionCall& call, const Tensor& workspace) override {
    if (suits_own_kernel(call)) return run_own_kernel(call, workspace);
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
    const Attention& attention = call.attention;
    return is_hopper(device_.state().backend->capability()) && suits_cudnn(call) &&
           !attention.lengths && attention.scale > 0 &&
           attention.value_size() == attention.head_size &&
           hopper::takes({.backward = call.backward(),
                          .deterministic = device_.options().deterministic,
                          .causal = attention.causal,
                          .drops = attention.dropout.rate != 0,
                          .head_size = attention.head_size,
                          .length = attention.length,
                          .window = attention.window});
  }

  void run_own_kernel(const AttentionCall& call, const Tensor& workspace) const {
    const Attention& attention = call.attention;
    const int queries = narrow(call.log_sums.size());
    const int64_t keys = attention.samples * attention.kv_heads * attention.length;
    expect(!call.backward() || workspace.bytes() >= hopper::backward_workspace_bytes(
                                                        queries, keys, attention.head_size),
           "room for attention's sums");
    const auto rows = [](const Tensor& tensor) { return hopper::Rows{tensor.data, tensor.stride}; };
    const hopper::Attention own{.fp16 = call.out.dtype == DType::fp16,
                                .samples = narrow(attention.samples),
                                .length = narrow(attention.length),
                                .heads = narrow(attention.heads),
                                .kv_heads = narrow(attention.kv_heads),
                                .head_size = narrow(attention.head_size),
                                .scale = attention.scale,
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

  /// Returns null, and logs why, if the call must use blocked attention.
  const FusedAttention* choose(const AttentionCall& call) {
    const bool drops = call.attention.dropout.rate > 0;
    const AttentionCall forward = forward_of(call);
    if (!suits_cudnn(call)) {
      expect(!drops || !suits_cudnn(forward),
             "attention's gradients to be aligned as its inputs are");
      if (call.attention.length == 1) return nullptr;
      return warn_of_slow_path(
          "cuDNN needs a precision of at most 16 bits, and a head size that is a multiple of 8 and "
          "at most 256");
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
      const Seeds seeds{.seed = seed_of(attention)};
      auto* on_device = static_cast<Seeds*>(seeds_.get());
      cuda::check(cudaMemcpyAsync(on_device, &seeds, sizeof seeds, cudaMemcpyHostToDevice,
                                  static_cast<cudaStream_t>(stream_.native())),
                  "send a seed");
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
