#pragma once

#include <span>
#include <vector>

#include "engine/engine.h"
#include "model/attention/kv_cache.h"
#include "parallel/counting_network.h"

namespace weft {

/// Runs a growing sequence through the layers that training uses, on one rank, with a KV cache.
class Continuation {
 public:
  /// `weights` holds every tensor of the causal model. The KV cache has room for `tokens` tokens.
  Continuation(const ModelConfig& config, TensorSource& weights, DType precision, int64_t tokens,
               Device& device);
  Continuation(const Continuation&) = delete;
  Continuation& operator=(const Continuation&) = delete;

  /// Takes the whole prompt first, and then one token per call. Returns the next token's logits.
  std::vector<float> feed(std::span<const int32_t> tokens);

 private:
  void move_to(int64_t first_token, int64_t tokens);
  Buffer upload(std::vector<int32_t> ids) const;
  Buffer run(int unit, const MicroBatch& batch, Buffer input);

  EngineOptions options_;
  CountingNetwork network_{0};  ///< Groups of one rank need neither MPI nor NCCL.
  ModelContext context_;
  Model model_;
  ChunkStore store_;
  KvCache cache_;
  int64_t fed_ = 0;
};

}  // namespace weft
