// A deck's values as typed fields. Each has passed its range check, and each path is absolute.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>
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

/// The deck's model.*, lora.* and preference.* keys.
struct ModelOptions {
  std::filesystem::path path;  ///< Empty if the deck has none.
  std::string variant;
  std::optional<ModelTask> task;  ///< If unset, complete_settings() takes it from config.json.
  std::vector<std::string> set;   ///< KEY=VALUE overrides of config.json, one for each KEY.
  ModelInit init = ModelInit::family;
  std::vector<std::string> freeze;
  int64_t lora_rank = 0;
  std::optional<double> lora_alpha;
  double lora_dropout = 0;
  std::vector<std::string> lora_targets;
  std::vector<std::string> lora_also_train;
  double preference_beta = 0.1;
};

/// The deck's train.* keys.
struct TrainOptions {
  /// A deck sets at most one of `steps`, `epochs` and `tokens`, and `weft train` requires one.
  std::optional<int64_t> steps;
  std::optional<double> epochs;
  std::optional<int64_t> tokens;
  int64_t global_batch = 0;  ///< 0 if the deck has none, which only `weft eval` allows.
  int64_t micro_batch = 1;   ///< If the deck says auto, this is 1 until the planner has chosen.
  DType precision = built_for_gpu() ? DType::bf16 : DType::fp32;
  bool fp32_residual = false;
  double z_loss = 0;
  int64_t seed = 0;
  int64_t eval_every = 0;
  std::optional<int64_t> eval_samples;  ///< If unset, all samples are scored.
  bool deterministic = !built_for_gpu();
};

/// The deck's moe.* keys. complete_settings() sets both for an MoE model; a dense one has neither.
struct MoeOptions {
  std::optional<double> balance_loss;
  std::optional<double> z_loss;
  std::optional<double> bias_rate;
};

/// The deck's run.* keys.
struct RunOptions {
  std::filesystem::path dir;
  std::filesystem::path from;             ///< Empty if the deck has none.
  std::vector<std::string> allow_change;  ///< Names of keys.
  std::optional<int64_t> stop_at;
  std::optional<double> time_limit_s;  ///< If unset, the Slurm job's limit applies.
  double timeout_s = 600;
  int64_t audit_every = 1000;
  int64_t layer_metrics_every = 0;
  bool profile = false;
};

constexpr const char* micro_batch_key = "train.micro-batch";
constexpr const char* shard_ranks_key = "memory.shard-ranks";
/// The keys that `weft plan --search` and parallel.auto choose. None of them changes the result.
constexpr const char* layout_keys[] = {
    "parallel.tensor", "parallel.context",       "parallel.pipeline", "parallel.virtual-stages",
    "parallel.expert", "parallel.expert-tensor", micro_batch_key,     "memory.zero",
    shard_ranks_key,   "memory.recompute",       "memory.placement"};

/// What a deck leaves to the planner.
struct AutomaticOptions {
  bool layout = false;
  std::filesystem::path machine;  ///< Empty if the deck has none.
  /// These stay open in a saved deck, whatever values they have been given since.
  std::set<std::string> open_keys{micro_batch_key};
};

inline std::filesystem::path default_cache_folder(const RunOptions& run) {
  return run.dir / "cache";
}

struct Settings {
  ModelOptions model;
  DataOptions data;
  TrainOptions train;
  OptimizerOptions optimizer;
  Layout layout;  ///< The data-parallel size has no key, and takes the remaining ranks.
  AutomaticOptions automatic;
  MemoryOptions memory;
  MoeOptions moe;
  CheckpointOptions checkpoint;
  RunOptions run;
};

/// Writes every value in effect in the syntax of a deck.
std::string deck_text(const Settings& settings);

/// Returns the values of the open keys as overrides, such as "--train.micro-batch=4".
std::string chosen_overrides(Settings settings);

/// Returns the text of a run's deck.ini. Its output paths are relative to that file, so the deck of
/// a copied run trains the copy.
std::string saved_deck_text(Settings settings);

/// Whether this file is a deck.ini that a run wrote, or an edited version of one.
bool is_saved_deck(const std::filesystem::path& file);

/// If `deck` was copied or moved along with its run but still names the old run.dir, puts the run's
/// outputs into the folder of `deck`. Refuses where only the user can know which run is meant.
void follow_copied_run(Settings& settings, const std::filesystem::path& deck);

/// Returns the value of each key that a resume may change only with run.allow-change. Equal values
/// have equal text, and an unset key has empty text.
std::map<std::string, std::string> result_affecting_values(const Settings& settings);

}  // namespace weft
