// The names that transformers and PEFT give to weight files.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/counts.h"

namespace weft {

enum class WeightFormat { safetensors, torch };

inline constexpr const char* peft_config_name = "adapter_config.json";
inline constexpr const char* peft_safetensors_name = "adapter_model.safetensors";
inline constexpr const char* peft_torch_name = "adapter_model.bin";

namespace hub {

/// The roles are listed in the order in which transformers looks for them.
enum class FileRole { single, index, shard };

struct WeightFile {
  WeightFormat format = WeightFormat::safetensors;
  FileRole role = FileRole::single;
  std::string variant;  ///< Empty for the plain model.
  std::string name;
};

std::string single_file_name(WeightFormat format, const std::string& variant);
std::string index_file_name(WeightFormat format, const std::string& variant);
/// `shard` counts from 1.
std::string shard_file_name(WeightFormat format, const std::string& variant, int64_t shard,
                            int64_t shards);

/// Whether this variant gives file names that are safe and that list_weight_files recognises.
bool is_variant_name(const std::string& variant);

/// The name of a file in `folder` that belongs to a PEFT adapter, which transformers would apply.
std::optional<std::string> adapter_file_in(const std::filesystem::path& folder);

/// The weight files of all variants in `folder`, in the order in which transformers prefers them.
std::vector<WeightFile> list_weight_files(const std::filesystem::path& folder);

}  // namespace hub
}  // namespace weft
