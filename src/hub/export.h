// Writes a model as a folder that transformers' from_pretrained loads.
#pragma once

#include <optional>

#include "hub/model_files.h"
#include "hub/weight_files.h"

namespace weft {

struct ExportOptions {
  WeightFormat format = WeightFormat::safetensors;
  std::optional<DType> dtype;  ///< The default is a type that loses no precision.
  /// The limit on the tensor data in one file. A larger tensor gets a file to itself.
  int64_t max_shard_bytes = 5'000'000'000;
  std::string variant;
  bool force = false;  ///< Replace what the folder holds.
};

struct ExportSummary {
  std::string architecture;
  DType dtype = DType::fp32;
  int64_t parameters = 0;
  int64_t shards = 0;
  std::string warning;  ///< What it leaves out, or why transformers cannot load it as it is.
};

/// Streams the weights a few MiB at a time. `folder` changes only after every file is written.
ExportSummary export_model(const ModelFiles& model, const std::filesystem::path& folder,
                           const ExportOptions& options);

}  // namespace weft
