#include "hub/model_files.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "architecture/families/families.h"
#include "architecture/families/fields.h"
#include "hub/config_text.h"
#include "hub/widened_weights.h"
#include "io/json_file.h"

namespace weft {
namespace {

namespace fs = std::filesystem;
using hub::FileRole;
using hub::WeightFile;

/// Chooses the weight file or shard index that transformers would open.
WeightFile choose_weights(const fs::path& folder, const std::string& variant) {
  std::vector<WeightFile> files = hub::list_weight_files(folder);
  if (files.empty()) {
    refuse(
        "{} holds no weights: no model.safetensors, pytorch_model.bin or index of their shards. "
        "To start at random, name its config.json instead.",
        folder.string());
  }
  const WeightFile first = files.front();
  std::erase_if(files, [](const WeightFile& file) { return file.role == FileRole::shard; });
  if (files.empty()) {
    refuse("{} holds shards, but not {}. Copy or download it too.", folder.string(),
           hub::index_file_name(first.format, first.variant));
  }
  std::set<std::string> variants;
  for (const WeightFile& file : files) {
    if (file.variant == variant) return file;
    variants.insert(file.variant.empty() ? "the one without a name" : hub::shown(file.variant));
  }
  if (!variant.empty()) {
    refuse("{} has no variant {}, only {}.", folder.string(), hub::shown(variant),
           fmt::join(variants, ", "));
  }
  if (variants.size() > 1) {
    refuse(
        "{} holds the variants {}. Choose one with model.variant (--from-variant in weft export).",
        folder.string(), fmt::join(variants, ", "));
  }
  return files.front();
}

/// Checks only the name, because the files in the Hugging Face cache are links to another folder.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  const auto is_control = [](unsigned char letter) { return letter < ' '; };
  return path.is_relative() && std::none_of(name.begin(), name.end(), is_control) &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

/// A config may name its weights' file itself, and transformers then opens no other.
WeightFile weights_entry(const fs::path& folder, const std::string& config,
                         const std::string& variant) {
  const nlohmann::json values = parse_json(config, "config.json");
  const families::Fields fields(values, nullptr);
  const std::string key = "transformers_weights";
  if (!fields.has(key) || !variant.empty()) return choose_weights(folder, variant);
  const std::string name = fields.text(key);
  const bool is_index = name.ends_with(".safetensors.index.json");
  if (!stays_inside(name) || !(is_index || name.ends_with(".safetensors"))) {
    fields.reject(key, "must name a safetensors file or index inside the model's folder");
  }
  return {.role = is_index ? FileRole::index : FileRole::single, .name = name};
}

void refuse_adapter(const fs::path& folder) {
  const std::optional<std::string> file = hub::adapter_file_in(folder);
  if (!file) return;
  refuse(
      "{} holds a PEFT adapter ({}). Name that folder itself as the model. An adapter's base may "
      "have no adapter of its own.",
      folder.string(), *file);
}

/// Maps each shard to the tensor names that the index expects in it.
std::map<std::string, std::set<std::string>> read_index(const fs::path& index) {
  const nlohmann::json root = read_json_file(index, hub::max_header_bytes);
  const auto map = root.find("weight_map");
  if (map == root.end() || !map->is_object()) hub::refuse_broken(index, "it has no weight_map");
  std::map<std::string, std::set<std::string>> shards;
  for (const auto& item : map->items()) {
    if (!item.value().is_string()) {
      hub::refuse_broken(index, "it names no file for " + hub::shown(item.key()));
    }
    const auto& shard = item.value().get_ref<const std::string&>();
    if (std::ssize(shard) > hub::max_name_bytes || !stays_inside(shard)) {
      refuse("{} names {}, which is not a file inside its folder.", index.string(),
             hub::shown(shard));
    }
    // Normalise the name, so that a shard with several spellings is parsed only once.
    shards[fs::path(shard).lexically_normal()].insert(item.key());
  }
  return shards;
}

std::unique_ptr<hub::StoredWeights> open_weights(const fs::path& folder, const WeightFile& entry) {
  auto weights = std::make_unique<hub::StoredWeights>();
  const fs::path file = folder / entry.name;
  if (entry.role == FileRole::single) {
    weights->add_file(file, entry.format);
    return weights;
  }
  for (auto& [shard, expected] : read_index(file)) {
    for (const std::string& name : weights->add_file(folder / shard, entry.format)) {
      expected.erase(name);
    }
    if (!expected.empty()) {
      refuse("{} puts {} in {}, which lacks it. Copy or download the model again.", file.string(),
             hub::shown(*expected.begin()), shard);
    }
  }
  return weights;
}

std::string read_config(const fs::path& file) {
  std::string text = read_text_file(file);
  if (!parse_json(text, file.string()).is_object()) {
    refuse("{} must hold a JSON object.", file.string());
  }
  return text;
}

}  // namespace

ModelFiles open_hub_model(const fs::path& path, const std::string& variant, bool ignores_adapter) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (error) {
    if (path.filename() == "config.json") refuse_adapter(path.parent_path());
    refuse("cannot open the model {}: {}. Name a folder or a config.json; weft downloads nothing.",
           path.string(), error.message());
  }
  ModelFiles model{.origin = path};
  if (fs::is_directory(status)) {
    if (!ignores_adapter) refuse_adapter(path);
    model.config = read_config(path / "config.json");
    auto weights = open_weights(path, weights_entry(path, model.config, variant));
    model.dtype = weights->dtype();
    model.weight_files = weights->files();
    nlohmann::json text_model = text_model_config(parse_json(model.config, "config.json"));
    if (const auto format = hub::take_quantization(text_model)) {
      model.weights =
          std::make_unique<hub::WidenedWeights>(std::move(weights), *format, path.string());
    } else {
      model.weights = std::move(weights);
    }
    model.config = as_trained(model.config);
    model.side_files = read_side_files(path, model.config);
    return model;
  }
  if (path.filename().string().starts_with("adapter_")) refuse_adapter(path.parent_path());
  if (path.extension() == ".safetensors" || path.extension() == ".bin") {
    refuse("{} is a weight file. Name its folder instead.", path.string());
  }
  if (!variant.empty()) {
    refuse("{} is a config, which has no variant {}. Name its folder, or leave the variant out.",
           path.string(), hub::shown(variant));
  }
  model.config = as_trained(read_config(path));
  model.side_files = read_side_files(path.parent_path(), model.config);
  return model;
}

}  // namespace weft
