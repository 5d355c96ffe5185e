// The commands that run a deck on all ranks.
#include "cli/commands.h"
#include "deck/deck.h"
#include "io/output_path.h"
#include "parallel/world.h"
#include "plan/start_planner.h"
#include "train/commands.h"
#include "train/output/run_folder.h"
#include "train/setup.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

/// Reads the deck on every rank. `check` refuses a deck that the command cannot run, and then all
/// ranks exit together.
Settings agreed_settings(World& world, const Arguments& arguments,
                         const std::function<void(const Settings&)>& check) {
  Settings settings;
  world.agree([&] {
    settings = read_deck(arguments.operands[0], arguments.overrides);
    check(settings);
    check_output_folder(settings.data.cache_folder, "data.cache");
  });
  world.set_timeout(std::chrono::duration<double>(settings.run.timeout_s));
  return settings;
}

ExitCode run_train(World& world, const Arguments& arguments) {
  const Settings settings = agreed_settings(world, arguments, [](const Settings& deck) {
    require_training_keys(deck);
    check_run_folder(deck);
  });
  for (const std::string& note : idle_key_notes(settings)) say(world, "note: " + note);
  StartPlanner planner;
  return train(world, planner, settings);
}

ExitCode run_eval(World& world, const Arguments& arguments) {
  std::optional<fs::path> model;
  const Settings settings = agreed_settings(world, arguments, [&](const Settings& deck) {
    if (!deck.data.validates() || deck.data.train.empty()) require_key(deck, "data.valid");
    model = arguments.path("model");
  });
  StartPlanner planner;
  evaluate(world, planner, settings, model);
  return ExitCode::done;
}

ExitCode run_verify(World& world, const Arguments& arguments) {
  std::optional<int64_t> layers;
  const Settings settings = agreed_settings(world, arguments, [&](const Settings& deck) {
    require_training_keys(deck);
    layers = arguments.count("layers");
  });
  StartPlanner planner;
  return verify(world, planner, settings, layers);
}

}  // namespace

Command train_command() {
  return {
      .name = "train",
      .operands = {"DECK"},
      .summary = "Train a model, or resume its training.",
      .details =
          "Runs under mpirun or srun, or alone as one rank. The same command again resumes from "
          "the newest sound checkpoint in run.dir; a run that has reached its last step just "
          "exits with 0.",
      .takes_overrides = true,
      .run_on_ranks = run_train};
}

Command eval_command() {
  return {
      .name = "eval",
      .operands = {"DECK"},
      .summary = "Score a model on all of data.valid.",
      .details =
          "Scores MODEL, else the newest checkpoint in run.dir, else model.path. The last line "
          "of output is JSON with model, loss, perplexity (for a classifier, accuracy), tokens and "
          "sources. For DPO it has pairs, reward_margin and reward_accuracy.",
      .flags = {{"model", "MODEL", "A Hugging Face folder, a checkpoint or a run folder."}},
      .takes_overrides = true,
      .run_on_ranks = run_eval};
}

Command verify_command() {
  return {
      .name = "verify",
      .operands = {"DECK"},
      .summary = "Check that a layout gives the gradients of one rank.",
      .details =
          "Compares each parameter's fp32 gradient under the deck's layout with one rank's, and "
          "exits with 1 if any differs by more than 1e-4 in relative L2.",
      .flags = {{"layers", "N", "Keep N layers of a model that one rank cannot hold."}},
      .takes_overrides = true,
      .run_on_ranks = run_verify};
}

}  // namespace weft
