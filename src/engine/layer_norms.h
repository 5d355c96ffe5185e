#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "parallel/world.h"

namespace weft {

/// Returns the place of a named tensor's unit in the whole model: 0 for the embedding, 1 + i for
/// block i, and one more than the last block for the head.
int64_t place_in_model(const ModelConfig& config, const std::string& tensor);

/// L2 norms by the name of the metric, and then by place_in_model().
using LayerNorms = std::map<std::string, std::vector<double>>;

/// Collective. Returns the norms that the last update has measured over the trained parameters: of
/// the gradient before clipping, of the new weights, and of the change in the weights.
LayerNorms sum_layer_norms(World& world, Engine& engine, double loss_scale);

}  // namespace weft
