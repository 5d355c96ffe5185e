// The layouts that a search chooses among. None of their keys changes the result.
#pragma once

#include <set>

#include "deck/keys.h"
#include "plan/job.h"

namespace weft {

/// The values of the keys that the search sets.
struct Choice {
  Layout layout;
  int64_t micro_batch = 1;
  int zero = 1;
  Recompute recompute = Recompute::none;
  Placement placement = Placement::device;
  int shard_ranks = 0;
};

/// Whether both connect the same process groups.
bool same_groups(const Choice& a, const Choice& b);

/// Returns the job's own values of the keys that a search sets.
Choice choice_of(const EngineOptions& options);
void apply(const Choice& choice, int64_t global_batch, EngineOptions& options);

struct KeyValue {
  const Key* key = nullptr;
  std::string value;
};

/// Returns every key that the search sets for this model, even those that equal the deck's.
/// Sharding over all replicas has no value, and is left out.
std::vector<KeyValue> keys_of(const Choice& choice, const ModelConfig& config);
/// Returns the same keys as command-line overrides, such as "--parallel.tensor=8".
std::vector<std::string> overrides_of(const Choice& choice, const ModelConfig& config);

struct SearchSpace {
  int ranks = 1;
  int64_t global_batch = 1;
  std::set<std::string> fixed_keys;  ///< These keep the job's values.
  bool only_best = false;            ///< Without a ranking, most layouts are ruled out sooner.
};

/// Whether the search sets this key, unless it is fixed.
bool is_searched(const std::string& key);

/// The micro-batches worth trying, in ascending order: the divisors of a rank's samples, and near
/// each power of two the size that pads them least.
std::vector<int> micro_batch_sizes(const EngineOptions& options, const Layout& layout,
                                   int64_t global_batch);

/// Lists the choices that meet the divisibility rules and suit the precision, all with the job's
/// placement. Those that save less memory come first.
std::vector<Choice> list_choices(const Job& job, const SearchSpace& space);

}  // namespace weft
