#include "train/run_start.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/changes.h"
#include "checkpoint/checksum.h"
#include "checkpoint/folders.h"
#include "checkpoint/format_1_json.h"
#include "checkpoint/open_model.h"
#include "checkpoint/resume.h"
#include "checkpoint/retention.h"
#include "data/position.h"
#include "data/source_paths.h"
#include "deck/deck.h"
#include "deck/values.h"
#include "engine/saved_state.h"
#include "hub/config_text.h"
#include "io/atomic_file.h"
#include "io/json_file.h"
#include "memory/fillers.h"
#include "optim/learning_rate.h"
#include "train/format_1_run.h"
#include "train/model_tuning.h"
#include "train/output/run_folder.h"
#include "train/reference_scores.h"
#include "train/run_tokenizer.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

constexpr const char* config_key = "model.path config.json";

std::string fingerprint_of_config(const std::string& text, const std::string& name) {
  return checkpoint::checksum_text(parse_json(text, name).dump());
}

/// Replaces the entries of data.train with each source's weight, last name and fingerprint.
void describe_sources(const std::vector<MixedSource>& sources, ResultSettings& values) {
  std::erase_if(values, [](const auto& entry) { return entry.first.starts_with("data.train"); });
  double total = 0;
  for (const MixedSource& source : sources) total += source.weight;
  std::string& list = values["data.train"];
  for (const MixedSource& source : sources) {
    const std::string name = last_name(source.name);
    list += fmt::format("{}{:.6g} {}", list.empty() ? "" : ", ", source.weight / total, name);
    values["data.train " + name] += source.fingerprint;
  }
}

void describe_tokenizer(const SideFiles& files, ResultSettings& values) {
  for (const auto& [name, bytes] : tokenizer_among(files)) {
    values["data.tokenizer " + name] = checkpoint::checksum_text(bytes);
  }
}

/// A new run can adapt a model's tensors to its config, but a resume takes them as they are.
void check_tensors_fit(const OpenModel& model, const CheckpointState& saved) {
  const auto refuse_if = [&](bool differs, const std::string& action) {
    if (!differs) return;
    refuse("a resume cannot {} of {}. Name it in model.path, with a new run.dir", action,
           model.files.origin.string());
  };
  const StrictWeights& weights = model.weights.value();
  const std::vector<std::string> classes = parse_model_config(saved.config).classes;
  refuse_if(!weights.absent().empty(), "add a head to the model");
  refuse_if(model.files.adapter.has_value() != (model.config.adapters.rank > 0),
            model.files.adapter ? "merge the adapters" : "add adapters to the model");
  refuse_if(weights.new_tokens() > 0, "grow the vocabulary");
  refuse_if(
      classes != model.config.classes && std::ranges::is_permutation(classes, model.config.classes),
      "reorder the classes");
}

struct DefaultRate {
  double rate;
  const char* reason;
};

DefaultRate default_rate(const Settings& settings, const OpenModel& model) {
  const double least = settings.optimizer.min_lr;
  const bool has_adapters = model.config.adapters.rank > 0;
  if (settings.model.task == ModelTask::preference) {
    if (has_adapters) return {std::max(1e-5, least), "the default for DPO with LoRA"};
    return {std::max(1e-6, least), "the default for DPO"};
  }
  if (has_adapters) return {std::max(2e-4, least), "the default for LoRA"};
  return {default_learning_rate(settings.optimizer, model.weights.has_value()),
          model.weights ? "the default from trained weights" : "the default from random weights"};
}

std::vector<MixedSource> sources_at(const std::string& position) {
  return parse_position(position, 1).sources;
}

}  // namespace

RunStart::RunStart(World& world, const Settings& deck)
    : world_(world),
      deck_(deck),
      hasher_(world),
      origins_(world, deck, hasher_),
      today_(world.broadcast(today())) {
  if (world.any(world.rank() == 0 && path_exists(deck.run.dir))) {
    world.agree([&] {
      if (world.rank() == 0) refuse_shared_checkpoints(deck.run.dir);
    });
    lock_ = std::make_unique<RunLock>(world, deck.run.dir);
    checkpoint_ = find_resume_point(
        world, *lock_, [&](const std::string& warning) { say(world, "warning: " + warning); });
  }
  const bool is_branch = !checkpoint_ && !deck.run.from.empty();
  if (is_branch) checkpoint_ = open_verified(world, origins_.resolve("run.from"));
  if (!checkpoint_) {
    open_new_run();
    return;
  }
  saved_ = checkpoint_->state();
  world.agree([&] {
    if (saved_.step > 0) return;
    refuse(
        "run.from: {} holds a model that no run has trained. Name it in model.path, and in "
        "data.continue-from to go on with unseen data",
        checkpoint_->folder().string());
  });
  world.agree([&] {
    if (deck.model.task != ModelTask::preference || saved_.settings["model.task"] == "preference")
      return;
    refuse(
        "{} was not trained on preferences, and DPO's reference is the model that a new run starts "
        "from. Name it in model.path, with a new run.dir and without run.from",
        checkpoint_->folder().string());
  });
  hasher_.remember(saved_);
  origins_.inherit(saved_, checkpoint_->folder(), is_branch);
  world.agree([&] {
    model_ = std::make_unique<OpenModel>(open_resumed_model(), deck.model, saved_.config);
  });
}

void RunStart::open_new_run() {
  model_path_ = origins_.resolve("model.path");
  const fs::path earlier = origins_.resolve("data.continue-from");
  world_.agree([&] {
    model_ = std::make_unique<OpenModel>(open_model(model_path_, deck_.model.variant), deck_.model);
    config_fingerprint_ = fingerprint_of_config(model_->files.config, model_path_);
    if (earlier.empty()) return;
    continued_from_ = open_checkpoint(earlier);
    if (!continued_from_) {
      refuse("data.continue-from: {} is no checkpoint or run folder", earlier.string());
    }
    hasher_.remember(continued_from_->state());
  });
}

/// A checkpoint holds all that a resume needs, so only an edited config or tokenizer is read from
/// the model that the run began with. first_state() then refuses the edit unless it is allowed.
ModelFiles RunStart::open_resumed_model() {
  ModelFiles files{checkpoint_->folder(), saved_.config, saved_.side_files,
                   tensors_under(checkpoint_)};
  split_off_saved_adapter(files, saved_);
  const fs::path& path = deck_.model.path;
  const fs::path config = path_exists(path / "config.json") ? path / "config.json" : path;
  config_fingerprint_ = saved_.settings[config_key];
  if (std::error_code ignored; !path.empty() && fs::is_regular_file(config, ignored)) {
    // A run that began in format 1 may have spellings in its config that only that format took.
    const std::string text = read_text_file(config);
    files.config = as_trained(checkpoint::as_strict_json(text));
    if (fingerprint_of_config(files.config, config) != config_fingerprint_) {
      config_fingerprint_ = fingerprint_of_config(text, config);
    }
  }
  const std::optional<SideFiles> tokenizer = changed_tokenizer(deck_, saved_);
  keeps_tokenizer_ = !tokenizer;
  if (tokenizer && deck_.data.tokenizer.empty()) files.side_files = *tokenizer;
  return files;
}

Settings RunStart::complete() const {
  Settings settings = deck_;
  OptimizerOptions& optimizer = settings.optimizer;
  if (!optimizer.lr) {
    const auto [rate, reason] =
        checkpoint_
            ? DefaultRate{parse_number(saved_.settings.at("optimizer.lr")), "as in the checkpoint"}
            : default_rate(settings, *model_);
    optimizer.lr = rate;
    check_min_lr(optimizer);
    say(world_, fmt::format("note: optimizer.lr is not set, so it is {}, {}.", rate, reason));
  }
  const auto keep_recorded = [&](const char* key, std::optional<double>& value) {
    const auto recorded = saved_.settings.find(key);
    if (value || recorded == saved_.settings.end() || recorded->second.empty()) return;
    value = parse_number(recorded->second);
  };
  // Format 1 took another default from the config, so a run in progress keeps what it recorded.
  if (std::ranges::count(deck_.run.allow_change, "moe.balance-loss") == 0) {
    keep_recorded("moe.balance-loss", settings.moe.balance_loss);
  }
  // The default depends on whether the run began at random, which only its record tells.
  keep_recorded("moe.bias-rate", settings.moe.bias_rate);
  if (keeps_tokenizer_) settings.data.saved_tokenizer = tokenizer_among(saved_.side_files);
  settings = complete_settings(std::move(settings), *model_, world_.size());
  settings.data.chat_date = today_;
  // One sample more or less would give a source another order, in which samples repeat.
  if (const auto& earlier = checkpoint_ ? checkpoint_ : continued_from_) {
    settings.data.takes_every_row =
        parse_position(earlier->state().data_position, 1).takes_every_row;
    adopt_saved_chat(settings.data, earlier->state());
  }
  return settings;
}

Fingerprints RunStart::fingerprints() const {
  return deck_.checkpoint.off() && !checkpoint_ && !continued_from_ ? Fingerprints::skipped
                                                                    : Fingerprints::taken;
}

DataOptions RunStart::prepare_inputs(const DataOptions& data,
                                     const std::function<bool()>& should_stop) {
  DataOptions prepared = prepare_sources(world_, data, true, should_stop, &hasher_);
  if (fingerprints() == Fingerprints::skipped) return prepared;
  // This can take long, so it follows the checks of the data.
  prepared.file_hashes.merge(hasher_.hash([&] {
    std::vector<SourcePaths> sources = training_sources(prepared);
    if (deck_.train.eval_every > 0) {
      std::ranges::move(validation_sources(prepared), std::back_inserter(sources));
    }
    return content_files(sources, /*text=*/false);
  }));
  if (!checkpoint_) origins_.add("model.path", model_path_);
  if (continued_from_) origins_.add("data.continue-from", continued_from_->folder());
  return prepared;
}

Settings RunStart::place(Settings settings, TrainingStream& stream) {
  if (checkpoint_) {
    migrated_ = migrate_position(saved_, checkpoint_->folder(), settings.data, stream);
    stream.restore(saved_.data_position);
    const int64_t keep = settings.checkpoint.keep;
    settings.checkpoint = with_inherited_keep(settings.checkpoint, saved_, deck_.run.dir);
    if (settings.checkpoint.keep != keep) {
      say(world_, fmt::format("checkpoint.keep stays at {}. To lower it, give --checkpoint.keep={}",
                              settings.checkpoint.keep, keep));
    }
  } else if (continued_from_) {
    CheckpointState earlier = continued_from_->state();
    for (const std::string& line :
         migrate_position(earlier, continued_from_->folder(), settings.data, stream)) {
      say(world_, "note: " + line);
    }
    stream.take_over(earlier.data_position);
  }
  if (settings.train.epochs) settings.train.steps = stream.end_after(*settings.train.epochs);
  if (settings.train.tokens) {
    settings.train.steps = stream.step_that_reaches(*settings.train.tokens, saved_.tokens);
  }
  return settings;
}

CheckpointState RunStart::first_state(const Settings& settings,
                                      const TrainingStream& stream) const {
  CheckpointState state = saved_;
  state.format_version = checkpoint_format_version;
  state.config = model_->config_text;
  state.side_files = side_files_in_effect(settings.data, *model_);
  state.deck = saved_deck_text(settings);
  state.settings = result_affecting_values(settings);
  // Inputs count by their content, so that a project can be moved and then resumed.
  for (const char* key : {"model.path", "data.tokenizer", "data.continue-from"}) {
    state.settings[key] = last_name(state.settings[key]);
  }
  state.settings[config_key] = config_fingerprint_;
  record_chat(settings.data, stream, state);
  describe_sources(sources_at(stream.position()), state.settings);
  state.records[run_folder_record] = deck_.run.dir;
  if (model_->config.adapters.rank > 0)
    state.records[adapter_record] = adapter_config_text(*model_);
  origins_.record_in(state);
  hasher_.record_in(state);
  if (checkpoint_) print_changes(settings, state, stream);
  return state;
}

void RunStart::print_changes(const Settings& settings, const CheckpointState& state,
                             const TrainingStream& stream) const {
  ResultSettings before = saved_.settings;
  ResultSettings now = state.settings;
  // A key that is newer than the checkpoint had the value that is now its default.
  before.merge(result_affecting_values({.model = {.task = settings.model.task}}));
  const std::string rate_before = before[learning_rate_key];
  before.erase(learning_rate_key);

  // The origins have been compared by content, and a new name for the same content is no change.
  for (const char* key : {"model.path", "data.continue-from"}) before[key] = now[key];
  // AdamW has no momentum, so a change from or to it is only the change of the name.
  if (before["optimizer.name"] != now["optimizer.name"] &&
      (before["optimizer.name"] == "adamw" || now["optimizer.name"] == "adamw")) {
    before["optimizer.momentum"] = now["optimizer.momentum"];
  }
  if (keeps_tokenizer_) before["data.tokenizer"] = now["data.tokenizer"];
  describe_tokenizer(saved_.side_files, before);
  describe_tokenizer(state.side_files, now);
  if (!deck_.data.chat_template.empty()) {
    for (auto* values : {&before, &now})
      values->erase(std::string("data.tokenizer ") + chat_template_name);
  }
  std::vector<MixedSource> sources = sources_at(saved_.data_position);
  const std::vector<SourceSummary> present = stream.sources();
  for (size_t i = 0; i < std::min(sources.size(), present.size()); ++i) {
    if (sources[i].fingerprint == present[i].fingerprint) sources[i].name = present[i].name;
  }
  describe_sources(sources, before);

  const std::vector<std::string> changes = permitted_changes(before, now, deck_.run.allow_change);
  say(world_,
      fmt::format("resume  after step {}, from {}", state.step, checkpoint_->folder().string()));
  for (const std::string& change : changes) say(world_, "changed " + change);
  const int64_t steps = settings.train.steps.value_or(0);
  if (saved_.format_version == 1) {
    say(world_,
        "migrate from checkpoint format 1: the corrected learning rate decay, tokenisation "
        "and epochs apply from here on");
    for (const std::string& line : migrated_) say(world_, "        " + line);
    const std::string epochs = before["train.epochs"];
    if (const int64_t former =
            epochs.empty() ? steps : former_last_step(saved_, parse_number(epochs));
        former != steps) {
      say(world_,
          fmt::format("        the run ends at step {}, and no longer at {}", steps, former));
    }
  } else if (changes.empty()) {
    return;
  }
  say(world_,
      fmt::format("        the learning rate was {} at step {}, and goes on with {:.6g}",
                  rate_before, state.step,
                  learning_rate(settings.optimizer, std::min(state.step + 1, steps), steps)));
}

void RunStart::load(const Settings& settings, Engine& engine, Optimizer& optimizer,
                    TrainingStream& stream) {
  if (checkpoint_) {
    world_.agree([&] { check_tensors_fit(*model_, saved_); });
    restore(world_, *checkpoint_, saved_, settings, engine, optimizer, stream);
  } else {
    world_.agree([&] {
      load_weights(engine, *model_);
      restore_moments(engine, nullptr);
    });
    engine.store().share_weights();
  }
}

void RunStart::score_reference(const Settings& settings, Engine& engine,
                               const TrainingStream& stream, const ValidationSet& validation,
                               const CheckpointState& state,
                               const std::function<bool()>& should_stop) {
  if (!settings.data.pairs) return;
  ReferenceScorer scorer(world_, engine, [&] {
    if (!checkpoint_) return;
    const fs::path start = origins_.locate("model.path");
    if (start.empty()) {
      throw AgreedError(ExitCode::bad_input,
                        "the run now reaches pairs that have no reference score, and model.path no "
                        "longer holds the model that it started from. Put that model back, or "
                        "undo the change to the run's length or data");
    }
    load_reference(world_, engine, start, deck_.model);
  });
  scorer.add_saved(agreed(world_, [&] {
    const bool reads = checkpoint_ && world_.rank() == 0;
    return reads ? checkpoint_->read_linked_file(checkpoint::reference_scores_name) : "";
  }));
  if (!settings.checkpoint.off()) {
    Digest reference;
    reference.add(origins_.content_of("model.path"));
    reference.add(state.config);
    if (state.records.contains(adapter_record)) reference.add(state.records.at(adapter_record));
    for (const char* key : {precision_key, "train.residual", "train.seed", "model.init"}) {
      reference.add(state.settings.at(key));
    }
    scorer.keep_journal(deck_.run.dir / checkpoint::reference_scores_name, reference.value());
  }
  scorer.cover(stream, settings.train.steps.value_or(0) - state.step, should_stop);
  if (settings.train.eval_every > 0) scorer.cover(validation, should_stop);
  reference_scores_ = scorer.finish();
  if (!checkpoint_ || !scorer.has_scored()) return;
  world_.agree([&] {
    engine.store().fill(Field::master,
                        source_filler(engine.device().compute(), *checkpoint_, weights_prefix));
  });
  engine.store().share_weights();
}

void RunStart::finish(const Settings& settings, Engine& engine, CheckpointState& state) {
  std::vector<checkpoint::LinkedFile> files;
  if (!settings.checkpoint.off() && (has_frozen_weights(*model_) || settings.data.pairs)) {
    linked_folder_.emplace(world_, deck_.run.dir);
    files = store_frozen_weights(world_, *model_, engine, settings.checkpoint.shard_bytes,
                                 *linked_folder_);
    world_.agree([&] {
      if (!settings.data.pairs || world_.rank() != 0) return;
      const fs::path file = linked_folder_->path() / checkpoint::reference_scores_name;
      write_atomically(file, std::exchange(reference_scores_, {}));
      files.push_back(checkpoint::describe_file(file));
    });
  }
  checkpoint::record_linked_files(files, state);
  model_.reset();
  checkpoint_.reset();
  continued_from_.reset();
  origins_.release();
}

const RunLock& RunStart::lock() {
  const bool is_new = !lock_;
  if (is_new) lock_ = std::make_unique<RunLock>(world_, deck_.run.dir);
  world_.agree([&] {
    if (world_.rank() != 0) return;
    if (is_new && !list_checkpoints(deck_.run.dir).empty()) {
      refuse("another job wrote to {} while this one was starting. Run the command again",
             deck_.run.dir.string());
    }
    origins_.pin();
  });
  return *lock_;
}

void record_learning_rate(CheckpointState& state, double lr) {
  state.settings[learning_rate_key] = fmt::format("{:.6g}", lr);
}

}  // namespace weft
