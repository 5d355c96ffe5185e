#include "engine/layer_norms.h"

#include <cmath>

namespace weft {

int64_t place_in_model(const ModelConfig& config, const std::string& tensor) {
  const TensorNames& names = config.names;
  if (tensor.starts_with(names.block)) return 1 + std::stoll(tensor.substr(names.block.size()));
  for (const std::string& module : {names.token_embedding, names.position_embedding,
                                    names.token_type_embedding, names.embedding_norm}) {
    if (tensor.starts_with(module + ".")) return 0;
  }
  return std::ssize(config.layers) + 1;
}

LayerNorms sum_layer_norms(World& world, Engine& engine, double loss_scale) {
  const ModelConfig& config = engine.options().config;
  constexpr int64_t columns = Chunk::squares_columns;
  std::vector<double> squares((config.layers.size() + 2) * columns);
  for (const auto& [tensor, sums] : engine.store().measured_squares()) {
    const int64_t first = place_in_model(config, tensor) * columns;
    for (int64_t column = 0; column < columns; ++column) squares[first + column] += sums[column];
  }
  world.sum(squares);

  LayerNorms norms;
  for (int64_t first = 0; first < std::ssize(squares); first += columns) {
    norms["layer_grad_norm"].push_back(std::sqrt(squares[first + Chunk::of_gradient]) / loss_scale);
    norms["layer_weight_norm"].push_back(std::sqrt(squares[first + Chunk::of_weights]));
    norms["layer_update_norm"].push_back(std::sqrt(squares[first + Chunk::of_update]));
  }
  return norms;
}

}  // namespace weft
