#include "engine/balancing_bias.h"

#include <map>
#include <numeric>
#include <string>
#include <vector>

namespace weft {

void update_balancing_biases(ChunkStore& store, Stream& compute, const ModelConfig& config,
                             std::span<const double> loads, double rate) {
  if (rate == 0 || loads.empty()) return;
  const int64_t experts = config.moe.experts;
  std::map<std::string, std::vector<float>> changes;
  for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) {
    const std::span<const double> own = loads.subspan(layer * experts, experts);
    const double total = std::accumulate(own.begin(), own.end(), 0.0);
    std::vector<float>& change = changes[block_module(config, layer, config.names.balancing_bias)];
    for (const double load : own) {
      const double excess = load * static_cast<double>(experts) - total;
      change.push_back(static_cast<float>(excess > 0 ? -rate : excess < 0 ? rate : 0));
    }
  }
  store.add_to_buffers([&](const ParameterSpec&, const Segment& segment) {
    float* first = changes.at(segment.tensor.name).data() + segment.box.col;
    compute.transfer(Tensor::over(first, DType::fp32, 1, segment.box.cols), segment.values);
  });
  compute.synchronize();  // The transfers read `changes`.
}

}  // namespace weft
