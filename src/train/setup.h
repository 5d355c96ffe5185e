// The start-up steps that train, eval and verify share.
#pragma once

#include <optional>
#include <string>

#include "data/training_stream.h"
#include "deck/settings.h"
#include "engine/memory_plan.h"
#include "hub/model_files.h"
#include "hub/strict_weights.h"
#include "parallel/world.h"
#include "train/file_hasher.h"

namespace weft {

/// Prints a line from rank 0.
void say(const World& world, std::string_view line);

/// Returns model.path, or run.from for a branch that has no model.path.
const std::filesystem::path& starting_model(const Settings& settings);

/// A model's files, checked against its config with model.set and model.task applied.
struct OpenModel {
  /// `weights_config` is the config that the weights were saved with, if that is not the files'.
  OpenModel(ModelFiles model_files, const ModelOptions& options,
            const std::string& weights_config = {});

  ModelFiles files;
  std::string config_text;
  ModelConfig config;
  std::optional<StrictWeights> weights;  ///< Unset for a bare config.json.
};

/// Fills in the values that follow from the model and the number of ranks, and refuses settings
/// that do not fit them.
Settings complete_settings(Settings settings, const OpenModel& model, int ranks);

/// These take the result of complete_settings().
EngineOptions engine_options(const Settings& settings, const ModelConfig& config,
                             bool trains = true);
Duties duties_of(const Settings& settings);
BatchShare batch_share(const EngineOptions& options, int rank);
/// Makes room for the packs that the opened data needs. Returns whether that changed the options,
/// in which case the memory must be reserved again.
bool adopt_packing(EngineOptions& options, bool training, bool validation);
/// Collective. fp8 may refuse a micro-batch of full-length samples whose pack it would take, so
/// under fp8 this looks into the data before any memory is planned.
void foresee_fp8_packs(World& world, const DataOptions& data, EngineOptions& options);

/// Collective.
std::unique_ptr<Device> open_device(World& world, const Settings& settings);

/// Collective. Rank 0 finds the sources' files. All ranks hash the text files, and tokenise those
/// that are not in the cache yet. Returns the options with the files and their hashes. `hasher` may
/// know some from an earlier start.
DataOptions prepare_sources(World& world, DataOptions data, bool for_training,
                            const std::function<bool()>& should_stop = {},
                            FileHasher* hasher = nullptr);

/// Reads this rank's shards of the weights, and initialises at random those that the files lack.
/// It is not collective, so the caller must then call the chunk store's share_weights().
void load_weights(Engine& engine, OpenModel& model);

/// Collective. Like World::agree, but returns the result of `work`.
template <class Work>
auto agreed(World& world, const Work& work) {
  std::optional<decltype(work())> result;
  world.agree([&] { result.emplace(work()); });
  return std::move(result).value();
}

}  // namespace weft
