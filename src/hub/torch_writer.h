#pragma once

#include <filesystem>

#include "hub/band_reader.h"

namespace weft::hub {

/// Writes a state dict as torch.save would, such that torch.load takes it with weights_only.
void write_torch_file(const std::filesystem::path& path, const Shard& shard);

/// The data.pkl of that file. The storage of tensor i has the key i.
std::string state_dict_pickle(const std::vector<NamedTensor>& tensors, DType dtype);

}  // namespace weft::hub
