// The fastest attention that takes the call: weft's own for Hopper, cuDNN's, or the blocked one.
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

namespace weft::kernels {
namespace {

using cuda::AttentionShape;
using cuda::FusedAttention;

AttentionCall forward_of(AttentionCall call) {
  call.d_out = {};
  call.d_in = {};
  return call;
}

/// The backward pass to expect: gradients usually lie as their values do.
AttentionCall backward_of(AttentionCall call) {
  call.d_out = call.out;
  call.d_in = call.in;
  return call;
}

/// cuDNN numbers its draws within one call, so all that tells calls apart goes into the seed.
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
    const FusedAttention* fused = choose(call);
    const Blocking blocking = gpu_blocking(call.attention);
    const int64_t bytes =
        fused ? fused->workspace_bytes() : size_of(DType::fp32) * scratch_size(call, blocking);
    const Buffer larger =
        bytes > workspace.bytes() ? stream_.allocate(DType::u8, 1, bytes) : Buffer();
    void* memory = larger ? larger.data : workspace.data;
    if (fused) return run(*fused, call, memory);
    for (int64_t sample = 0; sample < call.attention.samples; ++sample) {
      attend_in_blocks(*this, call, blocking, sample, 0, static_cast<float*>(memory));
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
    expect(!call.backward() ||
               workspace.bytes() >= hopper::backward_workspace_bytes(queries, attention.head_size),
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

  const FusedAttention* choose(const AttentionCall& call) {
    const AttentionCall forward = forward_of(call);
    if (!suits_cudnn(forward)) return nullptr;
    // Asking for both now lets them compile side by side.
    const AttentionCall backward = backward_of(call);
    for (const AttentionCall& pass : {forward, backward}) {
      if (!suits_own_kernel(pass)) kernel_for(pass);
    }
    // The two methods draw different masks, so with dropout both passes must take the same one.
    const bool drops = call.attention.dropout.rate > 0;
    if (drops && !(kernel_for(forward).get() && kernel_for(backward).get())) return nullptr;
    const FusedAttention* fused = suits_cudnn(call) ? kernel_for(call).get().get() : nullptr;
    expect(fused != nullptr || !drops, "attention's gradients to be aligned as its inputs are");
    return fused;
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

  void run(const FusedAttention& fused, const AttentionCall& call, void* workspace) {
    const Attention& attention = call.attention;
    FusedAttention::Addresses addresses{
        call.in.q.data,     call.in.k.data,         call.in.v.data,        call.out.data,
        call.d_in.q.data,   call.d_in.k.data,       call.d_in.v.data,      call.d_out.data,
        call.log_sums.data, attention.lengths.data, attention.lengths.data};
    if (attention.dropout.rate > 0) {
      // CUDA has read a small, unpinned source by the time that it returns.
      const Seeds seeds{.seed = seed_of(attention)};
      auto* on_device = static_cast<Seeds*>(seeds_.get());
      cuda::check(cudaMemcpyAsync(on_device, &seeds, sizeof seeds, cudaMemcpyHostToDevice,
                                  static_cast<cudaStream_t>(stream_.native())),
                  "send a seed");
      addresses[AttentionShape::seed] = &on_device->seed;
      addresses[AttentionShape::offset] = &on_device->offset;
    }
    fused.run(addresses, workspace);
    // cuDNN promises nothing about the rows of padding.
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
