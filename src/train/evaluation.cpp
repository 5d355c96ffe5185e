#include "train/commands.h"

#include <fmt/ranges.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "checkpoint/folders.h"
#include "checkpoint/linked_files.h"
#include "checkpoint/open_model.h"
#include "checkpoint/resume.h"
#include "engine/memory_plan.h"
#include "io/log.h"
#include "train/model_tuning.h"
#include "train/output/summary.h"
#include "train/reference_scores.h"
#include "train/run_tokenizer.h"
#include "train/setup.h"
#include "train/validation.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

// This many micro-batches for each pipeline stage keep the pipeline bubble small.
constexpr int64_t micro_batches_per_stage = 4;

fs::path scored_path(const Settings& settings, const std::optional<fs::path>& named) {
  if (!named && !list_checkpoints(settings.run.dir).empty()) return settings.run.dir;
  fs::path path = named.value_or(settings.model.path);
  if (path.empty()) {
    refuse("there is no model to score: {} has no checkpoint. Give --model or set model.path",
           settings.run.dir.string());
  }
  return path;
}

/// The score of randomly initialised weights says nothing about any training, so this warns of them
/// or refuses them. Returns the name of the random part, or null if there is none.
const char* check_weights(const World& world, const OpenModel& model, const Settings& settings) {
  const auto warn = [&](const std::string& text) {
    if (world.rank() == 0) log_line(stderr, "warning: " + text);
  };
  if (!model.weights) {
    warn(
        fmt::format("{} has no weights, so the score is that of random weights. To score a trained "
                    "model, give --model, or a run.dir other than {}.",
                    model.files.origin.string(), settings.run.dir.string()));
    return "random";
  }
  if (model.weights->absent().empty()) return nullptr;
  const std::string lack =
      fmt::format("{} has no {} for this task{}", model.files.origin.string(),
                  fmt::join(model.weights->absent(), ", "),
                  model.config.task == ModelTask::classify ? " and number of classes" : "");
  if (model.config.task != ModelTask::causal) {
    refuse(
        "{}, so the score would be that of a random head. Train one with weft train, or leave "
        "model.task and model.set as the model was trained",
        lack);
  }
  warn(lack + ", so the score is that of a random head.");
  return "random head";
}

/// The score does not depend on the batch size, so this picks one that fills every layout.
Settings scoring_settings(Settings deck, const OpenModel& model, int ranks) {
  const int64_t rounds = deck.layout.pipeline > 1 ? micro_batches_per_stage : 1;
  deck.train.global_batch = rounds * ranks * deck.train.micro_batch;
  return complete_settings(std::move(deck), model, ranks);
}

/// Gives the open keys the values that training would give them. Scoring needs far less memory, so
/// they keep their defaults where training would not fit.
void choose_as_training_would(const Launched& job, Planner& planner, const Settings& deck,
                              const OpenModel& model, Settings& scoring) {
  constexpr int64_t usual_samples_per_rank = 16;
  Settings training = scoring;
  training.train.global_batch = deck.train.global_batch > 0
                                    ? deck.train.global_batch
                                    : usual_samples_per_rank * job.world.size();
  EngineOptions options = engine_options(training, model.config);
  try {
    planner.choose(job, training, options, {});
  } catch (const AgreedError& error) {
    if (error.code() != ExitCode::bad_input) throw;
    return;
  }
  scoring = agreed(job.world, [&] { return scoring_settings(training, model, job.world.size()); });
}

/// The reference is model.path, unless the model is a checkpoint that has the pairs' scores.
void score_reference(World& world, Engine& engine, const ValidationSet& set, const OpenModel& model,
                     const ModelOptions& deck) {
  ReferenceScorer scorer(world, engine, [&] {
    if (deck.path.empty()) {
      throw AgreedError(ExitCode::bad_input,
                        "the pairs have no reference score. Name the reference in model.path");
    }
    load_reference(world, engine, choose_model(world, deck.path).path, deck);
  });
  scorer.add_saved(agreed(world, [&] {
    const auto saved = world.rank() == 0 ? open_checkpoint(model.files.origin) : nullptr;
    return saved ? saved->read_linked_file(checkpoint::reference_scores_name) : "";
  }));
  scorer.cover(set, {});
  scorer.finish();
  engine.device().synchronize();
}

}  // namespace

void evaluate(World& world, Planner& planner, const Settings& deck,
              const std::optional<fs::path>& model_path) {
  const char* random_part = nullptr;
  const ChosenModel chosen =
      choose_model(world, agreed(world, [&] { return scored_path(deck, model_path); }));
  OpenModel model = agreed(world, [&] {
    const std::string variant = locate_checkpoint(chosen.path) ? "" : deck.model.variant;
    ModelFiles files = open_model(chosen.path, variant);
    const ModelOptions as_stored = options_for_scoring(deck.model, files);
    OpenModel opened(std::move(files), as_stored);
    random_part = check_weights(world, opened, deck);
    return opened;
  });
  Settings settings = agreed(world, [&] {
    return scoring_settings(with_saved_tokenizer(deck, model.files.origin), model, world.size());
  });

  const std::unique_ptr<Device> device = open_device(world, settings);
  const std::unique_ptr<Network> network = make_network(world, *device);
  const Launched launched{world, *device, *network};
  world.agree([&] { planner.watch_calls(launched, settings); });
  choose_as_training_would(launched, planner, deck, model, settings);
  EngineOptions options = engine_options(settings, model.config, /*trains=*/false);
  foresee_fp8_packs(world, settings.data, options);
  MemoryPlan plan = reserve_memory(world, *device, *network, options, {.validates = true});
  const DataOptions data = prepare_sources(world, settings.data, false);
  const auto set = agreed(world, [&] { return std::make_unique<ValidationSet>(data); });

  if (adopt_packing(options, false, set->packs())) {
    plan = reserve_memory(world, *device, *network, options, {.validates = true});
  }
  Engine engine(plan.applied_to(options), world.rank(), *device, *network);
  print_summary(world, model, engine, plan);
  for (const std::string& note : set->notes()) say(world, note);
  if (settings.data.pairs) score_reference(world, engine, *set, model, deck.model);
  world.agree([&] { load_weights(engine, model); });
  engine.store().share_weights();

  const Score score = validate(world, engine, *set, [] { return false; }).value();
  const double loss = score.means.at("loss");
  device->synchronize();
  world.agree([&] {
    if (score.tokens == 0) {
      refuse("data.valid has no token to score. Check its files and data.sequence-length");
    }
    if (!std::isfinite(loss)) {
      fail("the loss is {}. Check the weights, or try a wider train.precision", loss);
    }
  });
  nlohmann::ordered_json line{{"model", model.files.origin.string()}, {"loss", loss}};
  line.update(score.means);
  if (model.config.task != ModelTask::classify && !settings.data.pairs)
    line["perplexity"] = std::exp(loss);
  line[settings.data.pairs ? "pairs" : "tokens"] = score.tokens;
  line["sources"] = score.sources_as_json();
  if (random_part != nullptr) line["weights"] = random_part;
  say(world, line.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace));
  world.agree([] {
    if (std::ferror(stdout) != 0) fail("cannot write to standard output");
  });
}

}  // namespace weft
