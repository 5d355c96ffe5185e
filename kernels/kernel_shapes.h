// The shapes of the kernels whose speed depends on more than their Cost.
#pragma once

#include <cstdint>
#include <variant>

namespace weft {

struct GemmShape {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t depth = 0;
};

struct AttentionShape {
  int64_t samples = 0;
  int64_t length = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  bool suits_hopper = false;  ///< Whether weft's own kernels take the call on a Hopper GPU.
  bool suits_cudnn = true;    ///< If neither takes it, attention runs in blocks of fp32 GEMMs.
};

using KernelShape = std::variant<std::monostate, GemmShape, AttentionShape>;

}  // namespace weft
