#include "checkpoint/write_model.h"

#include "checkpoint/linked_files.h"
#include "checkpoint/options.h"
#include "checkpoint/shard_files.h"
#include "checkpoint/value_writer.h"
#include "hub/band_reader.h"
#include "hub/staging.h"
#include "hub/weight_files.h"
#include "io/file.h"
#include "io/output_path.h"

namespace weft {

using namespace checkpoint;

namespace {

namespace fs = std::filesystem;

/// Lists the files of a checkpoint or a Hugging Face model. Those that make a folder count as a
/// model come first.
std::vector<std::string> model_files_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const char* name : {index_name, "config.json"}) {
    if (path_exists(folder / name)) names.emplace_back(name);
  }
  for (const hub::WeightFile& file : hub::list_weight_files(folder)) names.push_back(file.name);
  for (int64_t shard = 0; path_exists(folder / shard_name(shard)); ++shard) {
    names.push_back(shard_name(shard));
  }
  for (int64_t file = 0; path_exists(folder / frozen_file_name(file)); ++file) {
    names.push_back(frozen_file_name(file));
  }
  return names;
}

std::vector<std::string> clear_folder(const fs::path& folder, const fs::path& origin, bool force) {
  const auto paths_in = [](const fs::path& model) {
    std::vector<fs::path> paths;
    for (const std::string& name : model_files_in(model)) paths.push_back(model / name);
    return paths;
  };
  check_model_output(folder, paths_in(folder), paths_in(origin));
  std::vector<std::string> names = model_files_in(folder);
  if (!names.empty() && !force) {
    refuse("{} already holds a model ({}). Choose another folder, or replace it with --force.",
           folder.string(), names[0]);
  }
  return names;
}

/// Returns the blocks' checksums.
std::vector<uint32_t> write_values(TensorSource& weights, const Index& index,
                                   const fs::path& folder) {
  ValueWriter writer(folder, index);
  int64_t written = 0;
  for (const NamedTensor& tensor : weights.tensors()) {
    for (hub::BandReader band(weights, tensor); band.next(); written += band.box().size()) {
      writer.write({written, band.box().size()}, band.elements().data());
    }
  }
  return writer.finish();
}

}  // namespace

void write_model(const ModelFiles& model, const std::string& data_position, const fs::path& folder,
                 bool force) {
  std::vector<NamedTensor> tensors = model.weights->tensors();
  for (NamedTensor& tensor : tensors) tensor.name.insert(0, weights_prefix);
  Index index{.state = {.data_position = data_position,
                        .config = model.config,
                        .side_files = model.side_files},
              .layout = layout_for(std::move(tensors), CheckpointOptions().shard_bytes)};
  if (model.dtype) index.state.settings[precision_key] = name_of(*model.dtype);

  hub::Staging staging(folder);
  const std::vector<std::string> replaced = clear_folder(folder, model.origin, force);
  const fs::path& hidden = staging.hidden_folder();
  for (int64_t shard = 0; shard < index.layout.shards().count(); ++shard) {
    staging.add(shard_name(shard));
  }
  index.headers = create_shards_alone(hidden, index.layout.shards());
  index.block_checksums = write_values(*model.weights, index, hidden);
  staging.write(index_name, encode_index(index));
  staging.publish(replaced);
}

}  // namespace weft
