// Attention from matrix products, for any type, size and back end. It takes a block of queries at a
// time, with only the keys that they can see, so its memory is linear in the length. All of it is
// in fp32.
#pragma once

#include <vector>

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

/// Queries, and the keys that they may see: one sample, or one segment of a pack.
struct AttentionPart {
  struct Rows {
    int64_t first = 0;
    int64_t end = 0;

    int64_t count() const { return end - first; }
  };

  int64_t sample = 0;
  Rows queries;
  Rows keys;
  bool is_padding = false;  ///< Whether it is the rest of a pack, whose results are zeros.
};

/// Every query and every key of a sample is in exactly one of its parts.
std::vector<AttentionPart> parts_of(const Attention& attention, int64_t sample);

/// Does the pass for `blocking.kv_heads` key heads of one part, and for their query heads.
void attend_in_blocks(AttentionSteps& steps, const AttentionCall& call, Blocking blocking,
                      const AttentionPart& part, int64_t first_kv_head, float* scratch);

/// Does the pass for `blocking.kv_heads` key heads of each part of one sample.
void attend_in_blocks(AttentionSteps& steps, const AttentionCall& call, Blocking blocking,
                      int64_t sample, int64_t first_kv_head, float* scratch);

}  // namespace weft::kernels
