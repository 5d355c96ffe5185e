// Attention from matrix products, for any type, size and back end. It takes a block of queries at a
// time, with only the keys that they can see, so its memory is linear in the length. All of it is
// in fp32.
#pragma once

#include "kernels/portable/attention_softmax.h"
#include "kernels/runtime/attender.h"
#include "kernels/runtime/multiplier.h"

namespace weft::kernels {

/// What the method is made of: launches on a GPU, plain calls in one of a CPU's threads.
class AttentionSteps {
 public:
  virtual ~AttentionSteps() = default;

  virtual void clear(const Tensor& matrix) = 0;
  virtual void convert(const Tensor& from, const Tensor& to) = 0;
  virtual void multiply(const Gemm& product, const Batch& batch) = 0;
  virtual void softmax(const Attention& attention, const ScoreBlock& block) = 0;
};

/// How much is worked on at once.
struct Blocking {
  int64_t kv_heads = 1;
  int64_t queries = 1;
};

/// Large blocks of as many heads as `workspace_bytes` holds, to fill a GPU with few launches. One
/// head is the least, whatever the workspace.
Blocking gpu_blocking(const AttentionCall& call, int64_t workspace_bytes);

/// In floats.
int64_t scratch_size(const AttentionCall& call, Blocking blocking);

/// Does the pass for `blocking.kv_heads` key heads of one sample, and for their query heads.
void attend_in_blocks(AttentionSteps& steps, const AttentionCall& call, Blocking blocking,
                      int64_t sample, int64_t first_kv_head, float* scratch);

}  // namespace weft::kernels
