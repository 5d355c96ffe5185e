// A model as it lies on disk, before anything is checked against its config.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "hub/side_files.h"
#include "memory/named_tensor.h"

namespace weft {

/// What an adapter_config.json says about a LoRA adapter.
struct AdapterSettings {
  int64_t rank = 0;
  double alpha = 0;
  /// The rank of the experts' stacked gate and up factors, and their scale as a multiple of
  /// alpha / rank. See hub/expert_factors.h.
  int64_t gate_up_rank = 0;
  double gate_up_gain = 1;
  double dropout = 0;
  bool classifies = false;
  std::string base;               ///< The path or the name of the model that it adapts.
  std::set<std::string> modules;  ///< The full names of the adapted modules.
  /// The modules that differ from the base's, which PEFT calls modules_to_save.
  std::set<std::string> whole_modules;
};

struct StoredAdapter {
  AdapterSettings settings;
  std::shared_ptr<TensorSource> all;   ///< The model's tensors, unmerged, and the factors.
  std::shared_ptr<TensorSource> base;  ///< The same without the factors.
  std::string outside_blocks;          ///< An adapted module that weft can only merge, if any.
};

struct ModelFiles {
  std::filesystem::path origin;  ///< What was opened, for messages.
  std::string config;            ///< The text of config.json.
  SideFiles side_files;
  /// The tensors under their stored names (see StrictWeights), or null for a bare config.json.
  std::unique_ptr<TensorSource> weights;
  /// The type in which the weights are stored or, for a checkpoint, in which its run computed.
  std::optional<DType> dtype;
  std::vector<std::filesystem::path> weight_files;  ///< Those of a Hugging Face folder.
  /// A model may have a LoRA adapter. `weights` then has it merged in.
  std::optional<StoredAdapter> adapter;
};

/// Opens a Hugging Face folder, which must hold weights, or a config.json, of any name, with the
/// side files that lie next to it. `variant` may be empty unless the folder holds several. A
/// folder with a PEFT adapter is refused unless `ignores_adapter`: see hub/peft_folder.h.
ModelFiles open_hub_model(const std::filesystem::path& path, const std::string& variant,
                          bool ignores_adapter = false);

}  // namespace weft
