// The deck, typed. Each value has passed its range check, and each path is absolute.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/options.h"
#include "data/options.h"
#include "kernels/device.h"
#include "memory/options.h"
#include "optim/options.h"
#include "parallel/mesh.h"

namespace weft {

enum class ModelInit { family, scaled };

/// The deck's model.* keys.
struct ModelOptions {
  std::filesystem::path path;  ///< Empty if the deck has none.
  std::string variant;
  std::optional<ModelTask> task;  ///< None follows config.json, until the settings are completed.
  std::vector<std::string> set;   ///< KEY=VALUE, laid over config.json; each KEY once.
  ModelInit init = ModelInit::family;
};

/// The deck's train.* keys.
struct TrainOptions {
  /// The deck gives one of the two at most, and `weft train` has made sure of one.
  std::optional<int64_t> steps;
  std::optional<double> epochs;
  int64_t global_batch = 0;  ///< 0 if the deck has none, which only `weft eval` allows.
  int64_t micro_batch = 1;
  DType precision = built_for_gpu() ? DType::bf16 : DType::fp32;
  int64_t seed = 0;
  int64_t eval_every = 0;
  std::optional<int64_t> eval_samples;  ///< None is all.
  bool deterministic = !built_for_gpu();
};

/// The deck's moe.* keys. Completed settings have both for a model with experts, and else neither.
struct MoeOptions {
  std::optional<double> balance_loss;
  std::optional<double> z_loss;
};

/// The deck's run.* keys.
struct RunOptions {
  std::filesystem::path dir;
  std::filesystem::path from;             ///< Empty if the deck has none.
  std::vector<std::string> allow_change;  ///< Names of keys.
  std::optional<int64_t> stop_at;
  std::optional<double> time_limit_s;  ///< None is Slurm's.
  double timeout_s = 600;
  bool profile = false;
};

inline std::filesystem::path default_cache_folder(const RunOptions& run) {
  return run.dir / "cache";
}

struct Settings {
  ModelOptions model;
  DataOptions data;
  TrainOptions train;
  OptimizerOptions optimizer;
  Layout layout;  ///< Its `data` is no key: it takes the ranks that remain.
  MemoryOptions memory;
  MoeOptions moe;
  CheckpointOptions checkpoint;
  RunOptions run;
};

/// Every value in effect, as a deck.
std::string deck_text(const Settings& settings);

/// The text of a run's deck.ini. What the run writes is named relative to that file, so the deck of
/// a copied run trains the copy.
std::string saved_deck_text(Settings settings);

/// Whether a run wrote this file, or the file that it was edited from.
bool is_saved_deck(const std::filesystem::path& file);

/// If `deck` was copied or moved along with its run but still names the old run.dir, puts the run's
/// outputs into the folder of `deck`. Refuses where only the user can know which run is meant.
void follow_copied_run(Settings& settings, const std::filesystem::path& deck);

/// By key, the values that a resume must not change unasked. Equal values have equal text; a key
/// without a value has empty text.
std::map<std::string, std::string> result_affecting_values(const Settings& settings);

}  // namespace weft
