// The parts of a published model that lie beside the text model which weft trains.
#pragma once

#include "architecture/config.h"

namespace weft {

/// Whether a stored tensor belongs to a multimodal model's vision tower or projector.
bool is_of_other_modality(const std::string& name, const ModelConfig& config);

/// These two convert the text model's names from and to those that it has in a multimodal model.
std::string text_model_name(const std::string& name, const ModelConfig& config);
std::string multimodal_name(const std::string& name, const ModelConfig& config);

/// Returns the layer for multi-token prediction that a tensor belongs to, or an empty string.
std::string prediction_layer_of(const std::string& name, const ModelConfig& config);

}  // namespace weft
