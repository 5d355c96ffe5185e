#include "checkpoint/open_model.h"

#include "checkpoint/reader.h"
#include "hub/adapted_model.h"
#include "hub/generation_config.h"
#include "hub/peft_config.h"
#include "hub/peft_folder.h"

namespace weft {
namespace {

ModelFiles open_checkpoint_or_folder(const std::filesystem::path& path,
                                     const std::string& variant) {
  const std::shared_ptr<Checkpoint> checkpoint = open_checkpoint(path);
  if (!checkpoint) return open_hub_model(path, variant);
  const std::filesystem::path& folder = checkpoint->folder();
  if (!variant.empty()) {
    refuse("{} is a checkpoint, and has no variant '{}'", folder.string(), variant);
  }
  const CheckpointState& state = checkpoint->state();
  for (const auto& [name, bytes] : state.side_files) {
    if (is_side_file_name(name)) continue;
    refuse("{} holds a file that no model folder may: '{}'", folder.string(), name);
  }
  ModelFiles model{folder, state.config, state.side_files, tensors_under(checkpoint)};
  ResultSettings settings = state.settings;
  if (settings["model.task"] == "causal" || settings["model.task"] == "preference") {
    add_end_token(model.side_files, settings["data.eos"], model.config);
  }
  if (const auto precision = state.settings.find(precision_key);
      precision != state.settings.end()) {
    // An fp8 run casts its factors from bf16 weights.
    model.dtype = precision->second == name_of(DType::fp32)   ? DType::fp32
                  : precision->second == name_of(DType::fp16) ? DType::fp16
                                                              : DType::bf16;
  }
  split_off_saved_adapter(model, state);
  return model;
}

}  // namespace

ModelFiles open_model(const std::filesystem::path& path, const std::string& variant) {
  if (!hub::adapter_file_in(path)) return open_checkpoint_or_folder(path, variant);
  return open_peft_folder(path, variant, [&](const std::filesystem::path& base) {
    return open_checkpoint_or_folder(base, variant);
  });
}

void split_off_saved_adapter(ModelFiles& model, const CheckpointState& state) {
  const auto record = state.records.find(adapter_record);
  if (record == state.records.end()) return;
  split_off_adapter(model, parse_adapter_settings(record->second, model.origin.string()));
}

}  // namespace weft
