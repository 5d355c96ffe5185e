#pragma once

namespace weft {

/// What a model predicts: the next tokens, hidden tokens, or one class for each sample. Only a deck
/// has the task `preference`, for which the model itself is causal.
enum class ModelTask { causal, masked, classify, preference };

}  // namespace weft
