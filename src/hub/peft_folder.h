// The folders that PEFT's save_pretrained writes for a LoRA adapter, and that vLLM serves.
#pragma once

#include <functional>

#include "hub/export.h"

namespace weft {

/// Opens a PEFT folder. Its base is the weights beside it, or else the folder that its config
/// names, which `open_base` opens.
ModelFiles open_peft_folder(
    const std::filesystem::path& folder, const std::string& variant,
    const std::function<ModelFiles(const std::filesystem::path&)>& open_base);

/// Writes the model's adapter, the modules that trained in full, and the side files.
ExportSummary export_adapter(const ModelFiles& model, const std::filesystem::path& folder,
                             const ExportOptions& options);

}  // namespace weft
