// DPO's reference is the model that the run started from. Each pair that the run will reach is
// scored with it once, before the first step, so that no second model is ever held.
#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "data/validation_set.h"
#include "io/file.h"
#include "train/setup.h"

namespace weft {

/// Fills an engine's table of reference margins. All members are collective, and all ranks end with
/// the same table.
class ReferenceScorer {
 public:
  /// `before_scoring` is called once, before the first pair that has no score yet. When it returns,
  /// the engine must hold the reference's weights.
  ReferenceScorer(World& world, Engine& engine, std::function<void()> before_scoring);

  /// Takes scores that rank 0 has in the form of `bytes`.
  void add_saved(const std::string& bytes);
  /// Takes the scores that an earlier job left in this file for the same `reference`, and appends
  /// each new one to it. A job that is killed before its first checkpoint then loses none.
  void keep_journal(const std::filesystem::path& path, int64_t reference);

  /// These two score the pairs that have no score yet. When `should_stop` returns true on any rank,
  /// they throw ExitCode::stopped_early.
  void cover(const TrainingStream& stream, int64_t steps, const std::function<bool()>& should_stop);
  void cover(const ValidationSet& set, const std::function<bool()>& should_stop);

  /// Whether any pair had to be scored.
  bool has_scored() const { return has_scored_; }
  /// Marks the table as complete, and returns it as the bytes of a file.
  std::string finish();

 private:
  void cover(const Batch& batch, const std::function<bool()>& should_stop);
  /// Returns the records that were new.
  std::string add_records(std::string_view bytes);

  World& world_;
  Engine& engine_;
  ReferenceMargins& margins_;
  std::function<void()> before_scoring_;
  std::optional<File> journal_;  ///< Only rank 0 has one.
  bool has_scored_ = false;
  std::chrono::steady_clock::time_point last_note_;
};

/// Collective. Fills the engine with the model at `path`, which has the engine's base tensors but
/// may have another adapter or none.
void load_reference(World& world, Engine& engine, const std::filesystem::path& path,
                    const ModelOptions& deck);

}  // namespace weft
