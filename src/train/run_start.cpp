#include "train/run_start.h"

#include <nlohmann/json.hpp>

#include "checkpoint/changes.h"
#include "checkpoint/checksum.h"
#include "checkpoint/folders.h"
#include "checkpoint/open_model.h"
#include "checkpoint/resume.h"
#include "checkpoint/retention.h"
#include "deck/deck.h"
#include "deck/values.h"
#include "engine/saved_state.h"
#include "hub/generation_ids.h"
#include "io/json_file.h"
#include "optim/learning_rate.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

constexpr const char* config_key = "model.path config.json";
constexpr const char* rate_key = "learning rate";  // A record, and no setting.

std::string fingerprint_of_config(const std::string& text) {
  const std::string canonical = parse_json(text, "config.json").dump();
  return fmt::format("{:08x}", checkpoint::checksum(canonical));
}

/// Files count by their content and last name, so that a project can be moved and then resumed.
ResultSettings result_settings(const Settings& settings, const TrainingStream& stream) {
  ResultSettings values = result_affecting_values(settings);
  for (const char* key : {"model.path", "data.tokenizer", "data.continue-from"}) {
    const fs::path path = values[key];
    values[key] = (path.has_filename() ? path : path.parent_path()).filename();
  }
  values["data.train"].clear();
  for (const SourceSummary& source : stream.sources()) {
    const std::string name = fs::path(source.name).filename();
    values["data.train"] +=
        fmt::format("{}{:.6g} {}", values["data.train"].empty() ? "" : ", ", source.weight, name);
    values["data.train " + name] += source.fingerprint;
  }
  return values;
}

/// The model's own, with the tokenizer and the end token that this run really uses.
SideFiles side_files_in_effect(const DataOptions& data, const OpenModel& model) {
  SideFiles files = model.files.side_files;
  if (!data.tokenizer.empty()) {
    std::erase_if(files, [](const auto& file) {
      return file.first != "generation_config.json" && !file.first.ends_with(".py");
    });
    files.merge(tokenizer_in_effect(data));
  }
  if (model.config.task != ModelTask::causal) return files;
  drop_ids_of_former_tokenizer(files, model.files.side_files);
  if (!data.eos.empty()) add_end_token(files, data.eos, model.config_text);
  return files;
}

}  // namespace

RunStart::RunStart(World& world, const Settings& settings)
    : world_(world), run_dir_(settings.run.dir) {
  std::error_code ignored;
  if (world.any(world.rank() == 0 && fs::exists(run_dir_, ignored))) {
    lock_ = std::make_unique<RunLock>(world, run_dir_);
    checkpoint_ = find_resume_point(
        world, *lock_, [&](const std::string& warning) { say(world, "warning: " + warning); });
  }
  if (!checkpoint_ && !settings.run.from.empty()) {
    checkpoint_ = open_verified(world, settings.run.from);
  }
  world.agree([&] { model_ = std::make_unique<OpenModel>(open_files(settings), settings.model); });
}

ModelFiles RunStart::open_files(const Settings& settings) {
  const fs::path& path = settings.model.path;
  if (!checkpoint_) {
    ModelFiles files = open_model(path, settings.model.variant);
    config_fingerprint_ = fingerprint_of_config(files.config);
    return files;
  }
  // A checkpoint holds all that a resume needs, so the model that the run began with may be gone.
  const CheckpointState& state = checkpoint_->state();
  if (state.step == 0) {
    refuse(
        "run.from: {} holds a model that no run has trained. Name it in model.path, and in "
        "data.continue-from to go on with unseen data",
        checkpoint_->folder().string());
  }
  ModelFiles files{checkpoint_->folder(), state.config, state.side_files,
                   tensors_under(checkpoint_)};
  const fs::path config = fs::is_directory(path) ? path / "config.json" : path;
  if (fs::is_regular_file(config)) {
    files.config = read_text_file(config);
    config_fingerprint_ = fingerprint_of_config(files.config);
  } else if (const auto saved = state.settings.find(config_key); saved != state.settings.end()) {
    config_fingerprint_ = saved->second;
  }
  return files;
}

Settings RunStart::complete(Settings deck) const {
  OptimizerOptions& optimizer = deck.optimizer;
  if (!optimizer.lr) {
    const bool trained = model_->weights.has_value();
    optimizer.lr = checkpoint_ ? parse_number(checkpoint_->state().settings.at("optimizer.lr"))
                               : default_learning_rate(optimizer, trained);
    check_min_lr(optimizer);
    say(world_, fmt::format("note: optimizer.lr is not set, so it is {}, {}.", *optimizer.lr,
                            checkpoint_ ? "as in the checkpoint"
                            : trained   ? "the default from trained weights"
                                        : "the default from random weights"));
  }
  return complete_settings(std::move(deck), *model_, world_.size());
}

const RunLock& RunStart::lock() {
  if (lock_) return *lock_;
  lock_ = std::make_unique<RunLock>(world_, run_dir_);
  world_.agree([&] {
    if (list_checkpoints(run_dir_).empty()) return;
    refuse("another job wrote to {} while this one was starting. Run the command again",
           run_dir_.string());
  });
  return *lock_;
}

Settings RunStart::place(Settings settings, TrainingStream& stream) const {
  if (checkpoint_) {
    stream.restore(checkpoint_->state().data_position);
    const int64_t keep = settings.checkpoint.keep;
    settings.checkpoint = with_inherited_keep(settings.checkpoint, checkpoint_->state(), run_dir_);
    if (settings.checkpoint.keep != keep) {
      say(world_, fmt::format("checkpoint.keep stays at {}. To lower it, give --checkpoint.keep={}",
                              settings.checkpoint.keep, keep));
    }
  } else if (const fs::path& earlier = settings.data.continue_from; !earlier.empty()) {
    const std::optional<fs::path> folder = locate_checkpoint(earlier);
    if (!folder) refuse("data.continue-from: {} is no checkpoint or run folder", earlier.string());
    stream.take_over(Checkpoint(*folder).state().data_position);
  }
  if (settings.train.epochs) settings.train.steps = stream.end_after(*settings.train.epochs);
  return settings;
}

CheckpointState RunStart::first_state(const Settings& settings,
                                      const TrainingStream& stream) const {
  CheckpointState state = checkpoint_ ? checkpoint_->state() : CheckpointState{};
  state.format_version = checkpoint_format_version;
  state.config = model_->config_text;
  state.side_files = side_files_in_effect(settings.data, *model_);
  state.deck = saved_deck_text(settings);
  const std::string saved_model = state.settings["model.path"];
  state.settings = result_settings(settings, stream);
  if (settings.model.path.empty()) state.settings["model.path"] = saved_model;
  state.settings[config_key] = config_fingerprint_;
  if (checkpoint_) print_changes(settings, state);
  return state;
}

void RunStart::load(const Settings& settings, Engine& engine, Optimizer& optimizer,
                    TrainingStream& stream) {
  world_.agree([&] {
    if (checkpoint_ && !model_->weights.value().absent().empty()) {
      refuse(
          "{} has no {}, and a resume cannot add a head. Name it in model.path, with a new run.dir",
          checkpoint_->folder().string(), model_->weights->absent().front());
    }
    if (checkpoint_ && model_->weights.value().new_tokens() > 0) {
      refuse("a resume cannot grow the vocabulary of {}. Name it in model.path, with a new run.dir",
             checkpoint_->folder().string());
    }
    if (checkpoint_) return;
    load_weights(engine, *model_);
    restore_moments(engine, nullptr);
  });
  checkpoint_ ? restore(world_, *checkpoint_, settings, engine, optimizer, stream)
              : engine.store().share_weights();
  model_.reset();
  checkpoint_.reset();
}

void RunStart::print_changes(const Settings& settings, const CheckpointState& state) const {
  ResultSettings saved = checkpoint_->state().settings;
  const std::string rate_before = saved[rate_key];
  saved.erase(rate_key);
  const std::vector<std::string> changes = permitted_changes(
      saved, state.settings, {settings.run.allow_change.begin(), settings.run.allow_change.end()});
  say(world_,
      fmt::format("resume  after step {}, from {}", state.step, checkpoint_->folder().string()));
  for (const std::string& change : changes) say(world_, "changed " + change);
  if (changes.empty()) return;
  const int64_t steps = settings.train.steps.value_or(0);
  say(world_,
      fmt::format("        the learning rate was {} at step {}, and goes on with {:.6g}",
                  rate_before, state.step,
                  learning_rate(settings.optimizer, std::min(state.step + 1, steps), steps)));
}

void record_learning_rate(CheckpointState& state, double lr) {
  state.settings[rate_key] = fmt::format("{:.6g}", lr);
}

}  // namespace weft
