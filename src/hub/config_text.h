// config.json as text, which is how runs and checkpoints carry it.
#pragma once

#include <string>
#include <vector>

#include "model/config.h"

namespace weft {

/// The text with each KEY=VALUE of `model.set` laid over it; unchanged if there are none.
std::string with_overrides(const std::string& config, const std::vector<std::string>& overrides);

/// The text of the same model with at most `count` layers.
std::string with_first_layers(const std::string& config, int64_t count);

ModelConfig parse_model_config(const std::string& config);

/// Refuses a config whose `architectures` asks for another task than predicting the next token.
void require_causal_task(const std::string& config);

}  // namespace weft
