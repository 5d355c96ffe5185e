#pragma once

#include "hub/reading.h"
#include "hub/stored_tensor.h"

namespace weft::hub {

/// The tensors of a state dict that torch.save wrote, as a zip archive or in its legacy format.
std::vector<StoredTensor> list_torch_file(const File& file);

}  // namespace weft::hub
