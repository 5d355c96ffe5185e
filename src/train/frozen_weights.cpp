#include "train/frozen_weights.h"

#include <algorithm>
#include <map>
#include <set>

#include "architecture/inventory.h"
#include "architecture/tuning.h"
#include "base/units.h"
#include "checkpoint/reader.h"
#include "hub/weight_formats.h"
#include "io/shared_storage.h"
#include "memory/fillers.h"

namespace weft {
namespace {

namespace fs = std::filesystem;
using checkpoint::LinkedFile;

/// Checkpoints carry these like frozen weights, so that an export can put them back.
std::vector<NamedTensor> other_modalities(const OpenModel& model) {
  return model.weights ? model.weights->other_modalities() : std::vector<NamedTensor>();
}

/// The frozen tensors as load_weights() gives them to the engine: read, or else drawn at random.
class StartingWeights final : public TensorSource {
 public:
  StartingWeights(OpenModel& model, Engine& engine)
      : model_(model), stream_(engine.device().compute()) {
    const std::vector<TensorSpec> specs = tensor_specs(model.config);
    draw_ = random_filler(stream_, engine.options().seed, specs);
    const TensorNames& names = model.config.names;
    for (const TensorSpec& spec : specs) {
      if (!spec.frozen) continue;
      tensors_.push_back(spec.tensor);
      // A drawn matrix only ever exists in the working precision, but small tensors may be fp32.
      const std::string module = parent_of(spec.tensor.name);
      const bool is_rounded =
          !spec.stays_fp32 && (spec.role == ParameterRole::hidden_matrix ||
                               module == names.token_embedding || module == names.head);
      if (model.weights && model.weights->has(spec.tensor.name)) continue;
      drawn_[spec.tensor.name] = {spec.tensor,
                                  is_rounded ? engine.options().precision : DType::fp32};
    }
    for (const NamedTensor& tensor : other_modalities(model)) {
      carried_.insert(tensors_.emplace_back(tensor).name);
    }
  }

  std::vector<NamedTensor> tensors() const override { return tensors_; }

  DType type_of(const std::string& name) const override {
    if (carried_.contains(name)) return model_.files.weights->type_of(name);
    return drawn_.contains(name) ? drawn_.at(name).second : model_.weights->type_of(name);
  }

  void read(const std::string& name, const Box& box, const Tensor& out) override {
    if (carried_.contains(name)) return model_.files.weights->read(name, box, out);
    if (!drawn_.contains(name)) return model_.weights->read(name, box, out);
    const Buffer values = stream_.allocate(DType::fp32, box.rows, box.cols);
    draw_({}, {.tensor = drawn_.at(name).first, .box = box, .values = values});
    stream_.transfer(values, out);
    stream_.synchronize();
  }

 private:
  OpenModel& model_;
  Stream& stream_;
  SegmentFiller draw_;
  std::vector<NamedTensor> tensors_;
  std::map<std::string, std::pair<NamedTensor, DType>> drawn_;
  std::set<std::string> carried_;
};

/// Each file holds tensors of one type.
std::vector<hub::Shard> plan_frozen_files(TensorSource& weights, int64_t file_bytes) {
  // The most tensors in a file, which keeps its header far below the limit for safetensors.
  constexpr size_t most_tensors = 1 << 15;
  std::vector<hub::Shard> files;
  std::map<DType, std::pair<size_t, int64_t>> open;  // The file's index, and the room left in it.
  for (const NamedTensor& tensor : weights.tensors()) {
    const DType dtype = weights.type_of(tensor.name);
    const int64_t bytes = tensor.size() * size_of(dtype);
    auto& [index, room] = open[dtype];
    if (bytes > room || files[index].tensors.size() == most_tensors) {
      index = files.size();
      room = file_bytes;
      files.push_back({.source = &weights, .dtype = dtype});
    }
    files[index].tensors.push_back(tensor);
    room -= bytes;
  }
  return files;
}

/// Returns the frozen files of the checkpoint that the model was opened from, if they hold exactly
/// the values that this run freezes.
std::vector<LinkedFile> reusable_files(const OpenModel& model) {
  const bool is_merged = model.files.adapter && model.config.adapters.rank == 0;
  if (is_merged || !model.weights || !model.weights->notes().empty() ||
      !path_exists(model.files.origin / "index.h5")) {
    return {};
  }
  const Checkpoint source(model.files.origin);
  std::set<std::string> wanted = model.config.frozen;
  for (const NamedTensor& tensor : other_modalities(model)) wanted.insert(tensor.name);
  if (source.frozen_names() != wanted) return {};
  std::vector<LinkedFile> files = checkpoint::linked_files_of(source.state());
  std::erase_if(files,
                [](const auto& file) { return !checkpoint::is_frozen_file_name(file.name); });
  return files;
}

}  // namespace

LinkedFolder::LinkedFolder(World& world, const fs::path& run_dir)
    : path_(checkpoint::linked_files_folder(run_dir)), removes_(world.rank() == 0) {
  world.agree([&] {
    if (!removes_) return;
    fs::remove_all(path_);
    create_folder(path_);
  });
  refresh_names(path_);
}

LinkedFolder::~LinkedFolder() {
  std::error_code ignored;  // The next start removes what is left.
  if (removes_) fs::remove_all(path_, ignored);
}

bool has_frozen_weights(const OpenModel& model) {
  return !model.config.frozen.empty() || !other_modalities(model).empty();
}

std::vector<LinkedFile> store_frozen_weights(World& world, OpenModel& model, Engine& engine,
                                             int64_t file_bytes, const LinkedFolder& folder) {
  if (!has_frozen_weights(model)) return {};
  std::vector<LinkedFile> own;
  world.agree([&] {
    if (world.rank() != 0) return;
    own = reusable_files(model);
    checkpoint::link_files(own, model.files.origin, folder.path());
  });
  const bool writes = !world.any(!own.empty());
  world.agree([&] {
    if (!writes) return;
    StartingWeights weights(model, engine);
    const std::vector<hub::Shard> files = plan_frozen_files(weights, file_bytes);
    for (int64_t index = world.rank(); index < std::ssize(files); index += world.size()) {
      const fs::path path = folder.path() / checkpoint::frozen_file_name(index);
      hub::write_safetensors(path, files[index]);
      own.push_back(checkpoint::describe_file(path));
    }
  });

  std::vector<LinkedFile> files;
  int64_t bytes = 0;
  for (const std::string& text : world.gather(checkpoint::linked_files_text(own))) {
    for (const LinkedFile& file : checkpoint::parse_linked_files(text)) {
      bytes += files.emplace_back(file).bytes;
    }
  }
  std::ranges::sort(files, {}, &LinkedFile::name);
  refresh_names(folder.path());
  if (writes) {
    say(world, fmt::format("stored  the frozen weights ({}), which all checkpoints share",
                           format_bytes(bytes)));
  }
  return files;
}

}  // namespace weft
