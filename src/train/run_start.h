// Where a run starts from: a model, its own newest checkpoint or another run's.
#pragma once

#include <memory>

#include "checkpoint/reader.h"
#include "checkpoint/run_lock.h"
#include "train/restore.h"

namespace weft {

/// Collective. A run folder is locked now if it exists, and otherwise only once all input has been
/// checked, so that a refused run leaves nothing behind.
class RunStart {
 public:
  RunStart(World& world, const Settings& settings);

  /// With the checkpoint's weights if there is one.
  OpenModel& model() { return *model_; }

  /// The deck in the checkpoint, or nothing for a new run.
  std::string resumed_deck() const { return checkpoint_ ? checkpoint_->state().deck : ""; }

  /// Like complete_settings(), and also fills in what the deck leaves to the run's history.
  Settings complete(Settings deck) const;

  /// Collective. Creates the folder if need be.
  const RunLock& lock();

  /// Moves the stream to where the run goes on. Returns the settings with the steps that
  /// train.epochs makes.
  Settings place(Settings settings, TrainingStream& stream) const;

  /// The state to go on from. Refuses changes that were not allowed, and prints those that were.
  CheckpointState first_state(const Settings& settings, const TrainingStream& stream) const;

  /// Collective. Fills the run from the checkpoint or the model, and then lets go of their files.
  void load(const Settings& settings, Engine& engine, Optimizer& optimizer, TrainingStream& stream);

 private:
  ModelFiles open_files(const Settings& settings);
  void print_changes(const Settings& settings, const CheckpointState& state) const;

  World& world_;
  std::filesystem::path run_dir_;
  std::unique_ptr<RunLock> lock_;
  std::shared_ptr<Checkpoint> checkpoint_;
  std::unique_ptr<OpenModel> model_;
  std::string config_fingerprint_;
};

/// Keeps the rate of the state's step, which a resume with changed keys prints.
void record_learning_rate(CheckpointState& state, double lr);

}  // namespace weft
