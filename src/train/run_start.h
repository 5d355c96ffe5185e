// Where a run starts from: a model, its own newest checkpoint or another run's.
#pragma once

#include <memory>

#include "checkpoint/reader.h"
#include "checkpoint/run_lock.h"
#include "data/validation_set.h"
#include "train/frozen_weights.h"
#include "train/origins.h"
#include "train/restore.h"

namespace weft {

/// The steps of a run's start, to be called in the order in which they are declared. A run folder
/// that exists is locked at once. A new one is created only after all input has been checked, so a
/// refused run leaves nothing behind.
class RunStart {
 public:
  /// Collective. Keeps a reference to `deck`.
  RunStart(World& world, const Settings& deck);

  /// The model has the checkpoint's weights if there is a checkpoint.
  OpenModel& model() { return *model_; }
  /// Returns the deck in the checkpoint, or nothing for a new run.
  const std::string& resumed_deck() const { return saved_.deck; }

  /// Returns one of the checkpoint's records, or nothing if there is none of that name.
  std::string saved_record(const std::string& name) const {
    return saved_.records.contains(name) ? saved_.records.at(name) : std::string();
  }

  /// Like complete_settings(), and also fills in what the deck leaves to the run's history.
  Settings complete() const;

  /// Collective. Calls prepare_sources(), and hashes the other inputs too.
  DataOptions prepare_inputs(const DataOptions& data, const std::function<bool()>& should_stop);
  /// A run that neither reads nor writes a checkpoint has no use for fingerprints.
  Fingerprints fingerprints() const;

  /// Moves the stream to where the run continues. Returns the settings with the number of steps
  /// that train.epochs or train.tokens makes.
  Settings place(Settings settings, TrainingStream& stream);

  /// Returns the state to continue from. Refuses changes that were not allowed, and prints the
  /// rest.
  CheckpointState first_state(const Settings& settings, const TrainingStream& stream) const;

  /// Collective. Fills the run from the checkpoint or the model.
  void load(const Settings& settings, Engine& engine, Optimizer& optimizer, TrainingStream& stream);

  /// Collective. Creates and locks the run folder if need be, and pins the run's origins in it.
  const RunLock& lock();

  /// Collective. In a run on preference pairs, has the starting model score those that the run will
  /// reach and that have no score yet.
  void score_reference(const Settings& settings, Engine& engine, const TrainingStream& stream,
                       const ValidationSet& validation, const CheckpointState& state,
                       const std::function<bool()>& should_stop);

  /// Collective. Stores the files that all checkpoints share, lists them in `state`, and closes the
  /// files that the run started from. This object must outlive the run's saves.
  void finish(const Settings& settings, Engine& engine, CheckpointState& state);

 private:
  void open_new_run();
  ModelFiles open_resumed_model();
  void print_changes(const Settings& settings, const CheckpointState& state,
                     const TrainingStream& stream) const;

  World& world_;
  const Settings& deck_;
  FileHasher hasher_;
  Origins origins_;
  std::string today_;  ///< Rank 0's date.
  std::unique_ptr<RunLock> lock_;
  std::optional<LinkedFolder> linked_folder_;
  std::shared_ptr<Checkpoint> checkpoint_;
  CheckpointState saved_;  ///< The state of `checkpoint_`, after any migration.
  std::unique_ptr<OpenModel> model_;
  std::filesystem::path model_path_;            ///< What model.path stands for, in a new run.
  std::shared_ptr<Checkpoint> continued_from_;  ///< That of data.continue-from, in a new run.
  std::string reference_scores_;                ///< The bytes of their file.
  std::string config_fingerprint_;
  bool keeps_tokenizer_ = false;
  std::vector<std::string> migrated_;  ///< Lines for the log.
};

/// Records the rate of the state's step, which a resume with changed keys prints.
void record_learning_rate(CheckpointState& state, double lr);

}  // namespace weft
