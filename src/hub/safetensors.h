// A safetensors file: the length of a JSON header, the header, then the tensors without gaps.
#pragma once

#include "hub/band_reader.h"
#include "hub/reading.h"
#include "hub/stored_tensor.h"

namespace weft::hub {

std::vector<StoredTensor> list_safetensors(const File& file);

void write_safetensors(const std::filesystem::path& path, const Shard& shard);

}  // namespace weft::hub
