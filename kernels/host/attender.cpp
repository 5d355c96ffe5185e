// Each thread takes one key head of one sample at a time, whose blocks stay in that core's cache.
#include "kernels/runtime/attender.h"

#include <algorithm>

#include "kernels/device.h"
#include "kernels/host/blas.h"
#include "kernels/host/convert.h"
#include "kernels/host/threads.h"
#include "kernels/runtime/blocked_attention.h"

namespace weft::kernels {
namespace {

constexpr Blocking blocking{.kv_heads = 1, .queries = 64};

class HostAttender : public Attender, AttentionSteps {
 public:
  explicit HostAttender(Device& device) : device_(device), scratches_(device.host_threads()) {}

  void attend(const AttentionCall& call, const Tensor& /*workspace*/) override {
    const int64_t kv_heads = call.attention.kv_heads;
    const int64_t size = scratch_size(call, blocking);
    host::share_out(call.attention.samples * kv_heads, device_.host_threads(),
                    [&](int64_t task, int thread) {
                      attend_in_blocks(*this, call, blocking, task / kv_heads, task % kv_heads,
                                       scratches_[thread].matrix(1, size).as<float>());
                    });
  }

 private:
  void clear(const Tensor& matrix) override { std::fill_n(matrix.as<float>(), matrix.size(), 0.F); }
  void convert(const Tensor& from, const Tensor& to) override { host::convert(from, to); }
  void multiply(const Gemm& product, const Batch& /*one*/) override { host::sgemm(product); }
  void softmax(const Attention& attention, const ScoreBlock& block) override {
    attention_softmax(device_.compute(), attention, block);
  }

  Device& device_;
  std::vector<host::Scratch> scratches_;
};

}  // namespace

std::unique_ptr<Attender> open_attender(Device& device) {
  return std::make_unique<HostAttender>(device);
}

}  // namespace weft::kernels
