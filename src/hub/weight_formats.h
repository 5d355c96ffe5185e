// Reading and writing the two formats of weight files.
#pragma once

#include "hub/band_reader.h"
#include "hub/stored_tensor.h"

namespace weft::hub {

/// One weight file to write.
struct Shard {
  TensorSource* source = nullptr;
  std::vector<NamedTensor> tensors;
  DType dtype = DType::fp32;
};

/// A safetensors file holds the length of a JSON header, the header, and the tensors without gaps.
std::vector<StoredTensor> list_safetensors(const File& file);
void write_safetensors(const std::filesystem::path& path, const Shard& shard);

/// Lists a state dict that torch.save wrote, as a zip archive or in its legacy format.
std::vector<StoredTensor> list_torch_file(const File& file);
/// Writes a state dict as torch.save would, such that torch.load takes it with weights_only.
void write_torch_file(const std::filesystem::path& path, const Shard& shard);
/// Returns the data.pkl of that file. The storage of tensor i has the key i.
std::string state_dict_pickle(const std::vector<NamedTensor>& tensors, DType dtype);

}  // namespace weft::hub
