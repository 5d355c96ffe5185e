#include "model/attention/kv_cache.h"

#include <algorithm>

#include "kernels/elementwise.h"

namespace weft {

KvCache::KvCache(Stream& compute, const ModelConfig& config, DType dtype, int64_t tokens)
    : compute_(compute) {
  const DeltaNetConfig& net = config.delta_net;
  for (const LayerConfig& layer : config.layers) {
    Layer& own = layers_.emplace_back();
    if (layer.has_delta_net) {
      own.state = compute.allocate(DType::fp32, net.value_heads * net.key_size, net.value_size);
      own.history = compute.allocate(dtype, net.taps - 1, net.channels());
      kernels::fill(compute, 0, own.state);
      kernels::fill(compute, 0, own.history);
    } else {
      own.keys = compute.allocate(dtype, tokens, config.kv_heads * config.head_size);
      own.values = compute.allocate(dtype, tokens, config.kv_heads * config.value_size());
    }
  }
}

int64_t KvCache::bytes_per_token(const ModelConfig& config, DType dtype) {
  const int64_t layers = std::ranges::count(config.layers, false, &LayerConfig::has_delta_net);
  return std::max<int64_t>(
      layers * config.kv_heads * (config.head_size + config.value_size()) * size_of(dtype), 1);
}

kernels::Qkv KvCache::extend(int64_t layer, int64_t cached, const kernels::Qkv& in) {
  const auto append = [&](const Tensor& rows, const Tensor& all) {
    kernels::copy(compute_, rows, all.row_range(cached, rows.rows));
    return all.row_range(0, cached + rows.rows);
  };
  return {in.q, append(in.k, layers_[layer].keys), append(in.v, layers_[layer].values)};
}

void KvCache::extend_history(int64_t layer, const Tensor& rows) {
  Buffer& history = layers_[layer].history;
  const int64_t added = std::min(rows.rows, history.rows);
  const int64_t staying = history.rows - added;
  Buffer next = compute_.allocate(history.dtype, history.rows, history.cols);
  kernels::copy(compute_, history.row_range(added, staying), next.row_range(0, staying));
  kernels::copy(compute_, rows.row_range(rows.rows - added, added), next.row_range(staying, added));
  history = std::move(next);
}

}  // namespace weft
