#include "model/attention/kv_cache.h"

#include "kernels/elementwise.h"

namespace weft {

KvCache::KvCache(Stream& compute, const ModelConfig& config, DType dtype, int64_t tokens)
    : compute_(compute),
      tokens_(tokens),
      keys_(compute.allocate(dtype, std::ssize(config.layers) * tokens,
                             config.kv_heads * config.head_size)),
      values_(compute.allocate(dtype, keys_.rows, config.kv_heads * config.value_size())) {}

int64_t KvCache::bytes_per_token(const ModelConfig& config, DType dtype) {
  return std::ssize(config.layers) * config.kv_heads * (config.head_size + config.value_size()) *
         size_of(dtype);
}

kernels::Qkv KvCache::extend(int64_t layer, int64_t cached, const kernels::Qkv& in) {
  const auto append = [&](const Tensor& rows, const Tensor& all) {
    const Tensor of_layer = all.row_range(layer * tokens_, tokens_);
    kernels::copy(compute_, rows, of_layer.row_range(cached, rows.rows));
    return of_layer.row_range(0, cached + rows.rows);
  };
  return {in.q, append(in.k, keys_), append(in.v, values_)};
}

}  // namespace weft
