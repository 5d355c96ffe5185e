// A model with a LoRA adapter, as a checkpoint or a PEFT folder holds one.
#pragma once

#include "hub/model_files.h"

namespace weft {

/// Takes the factors out of `model.weights` into `model.adapter`, and leaves the merged weights in
/// their place. All tensors must have the names of architecture/inventory.h.
void split_off_adapter(ModelFiles& model, AdapterSettings settings);

}  // namespace weft
