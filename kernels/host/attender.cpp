// Attention on the CPU. Each thread takes one KV head of one sequence at a time, so that the blocks
// of that head stay in the core's cache.
#include "kernels/runtime/attender.h"

#include <algorithm>

#include "kernels/convert.h"
#include "kernels/device.h"
#include "kernels/host/sgemm.h"
#include "kernels/host/threads.h"
#include "kernels/runtime/blocked_attention.h"

namespace weft::kernels {
namespace {

constexpr Blocking blocking{.kv_heads = 1, .queries = 64};

/// The steps of blocked attention for one thread, with that thread's scratch memory.
class ThreadSteps : AttentionSteps {
 public:
  explicit ThreadSteps(Device& device) : device_(device) {}

  void attend(const AttentionCall& call, const AttentionPart& part, int64_t kv_head) {
    attend_in_blocks(*this, call, blocking, part, kv_head,
                     scratch_.matrix(1, scratch_size(call, blocking)).as<float>());
  }

 private:
  void clear(const Tensor& matrix) override { std::fill_n(matrix.as<float>(), matrix.size(), 0.F); }
  void convert(const Tensor& from, const Tensor& to) override { host::convert(from, to); }
  void multiply(const Gemm& product, const Batch& /*one*/) override { sgemm_(product); }
  void softmax(const Attention& attention, const ScoreBlock& block) override {
    attention_softmax(device_.compute(), attention, block);
  }

  Device& device_;
  host::Sgemm sgemm_;
  host::Scratch scratch_;
};

class HostAttender : public Attender {
 public:
  explicit HostAttender(Device& device) : threads_(device.host_threads(), ThreadSteps(device)) {}

  void attend(const AttentionCall& call, const Tensor& /*workspace*/) override {
    const int64_t kv_heads = call.attention.kv_heads;
    std::vector<AttentionPart> parts;
    for (int64_t sample = 0; sample < call.attention.samples; ++sample) {
      std::ranges::copy(parts_of(call.attention, sample), std::back_inserter(parts));
    }
    host::share_out(std::ssize(parts) * kv_heads, narrow(std::ssize(threads_)),
                    [&](int64_t task, int thread) {
                      threads_[thread].attend(call, parts[task / kv_heads], task % kv_heads);
                    });
  }

 private:
  std::vector<ThreadSteps> threads_;
};

}  // namespace

std::unique_ptr<Attender> open_attender(Device& device) {
  return std::make_unique<HostAttender>(device);
}

}  // namespace weft::kernels
