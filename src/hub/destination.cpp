#include "hub/destination.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "architecture/families/families.h"
#include "architecture/inventory.h"
#include "hub/stored_tensor.h"
#include "io/file.h"
#include "io/json_file.h"

namespace weft::hub {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// How the folder's config compares with the export's, from the most alike to the least.
enum class Likeness { absent, same_model, same_tensors, different };

json essence_of(const json& config) {
  json essence = portable_config(config);
  for (const char* key : {"dtype", "torch_dtype", "transformers_version", "_name_or_path",
                          "architectures", multimodal_key}) {
    essence.erase(key);
  }
  return essence;
}

Likeness compare_config(const fs::path& file, const json& exported) {
  if (!path_exists(file)) return Likeness::absent;
  try {
    const json old = text_model_config(read_json_file(file));
    const json config = text_model_config(exported);
    if (essence_of(old) == essence_of(config)) return Likeness::same_model;
    const bool fits = named_tensors(model_config(old)) == named_tensors(model_config(config));
    return fits ? Likeness::same_tensors : Likeness::different;
  } catch (const Error&) {
    return Likeness::different;  // weft cannot read that config, so it is another model's.
  }
}

void refuse_overwriting(const fs::path& folder, Likeness likeness, const SideFiles& side_files) {
  const auto refuse_file = [&](const std::string& name) {
    refuse("{} already holds a different {}. Choose another folder, or replace it with --force.",
           folder.string(), name);
  };
  if (likeness > Likeness::same_model) refuse_file("config.json");
  for (const auto& [name, bytes] : side_files) {
    if (holds_other_bytes(folder / name, bytes)) refuse_file(name);
  }
}

}  // namespace

void check_side_file_name(const ModelFiles& model, const std::string& name) {
  if (is_side_file_name(name)) return;
  refuse("{} carries {}, which is no file of a model.", model.origin.string(), shown(name));
}

bool holds_other_bytes(const fs::path& file, const std::string& bytes) {
  return path_exists(file) && File(file).read_up_to(std::ssize(bytes) + 1) != bytes;
}

Clearance clear_for_export(const fs::path& folder, const json& config, const SideFiles& side_files,
                           const ExportOptions& options) {
  if (path_exists(folder / "index.h5")) {
    refuse("{} is a checkpoint. Export to a folder of its own.", folder.string());
  }
  if (const auto adapter = adapter_file_in(folder)) {
    refuse(
        "{} holds a PEFT adapter ({}), which transformers would apply to the export. Choose "
        "another folder.",
        folder.string(), *adapter);
  }
  std::vector<WeightFile> own = list_weight_files(folder);
  std::vector<WeightFile> others = own;
  std::erase_if(own, [&](const WeightFile& file) { return file.variant != options.variant; });
  std::erase_if(others, [&](const WeightFile& file) { return file.variant == options.variant; });
  std::ranges::stable_sort(own, {}, &WeightFile::role);
  if (!own.empty() && !options.force) {
    refuse(
        "{} already holds a model ({}). Choose another folder or --variant, or replace it with "
        "--force.",
        folder.string(), own[0].name);
  }

  const Likeness likeness = compare_config(folder / "config.json", config);
  if (!others.empty() && likeness == Likeness::different) {
    refuse(
        "{} holds {}, which would not fit this model's config.json. Choose another folder, or "
        "remove that variant.",
        folder.string(), others[0].name);
  }
  if (!options.force) {
    // A config without weights is the user's own, and a run may have started from it.
    SideFiles written = side_files;
    if (others.empty()) written["config.json"] = json_file_text(config);
    refuse_overwriting(folder, likeness, written);
  }

  Clearance clearance{.keeps_config = likeness == Likeness::same_model && !others.empty() &&
                                      !options.variant.empty()};
  for (const WeightFile& file : own) clearance.replaced.push_back(file.name);
  if (!own.empty() && others.empty() && likeness != Likeness::same_model) {
    // Another model's tokenizer or chat template would be taken for this one's.
    for (const std::string& name : list_side_files(folder)) clearance.replaced.push_back(name);
  }
  return clearance;
}

}  // namespace weft::hub
