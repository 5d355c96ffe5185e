#pragma once

namespace weft {

/// What a model predicts: the next tokens, hidden tokens, or one class for each sample.
enum class ModelTask { causal, masked, classify };

}  // namespace weft
