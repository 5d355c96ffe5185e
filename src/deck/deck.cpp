#include "deck/deck.h"

#include <algorithm>
#include <set>

#include "deck/deck_file.h"
#include "deck/keys.h"
#include "deck/values.h"
#include "io/anchor_path.h"
#include "optim/rules.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

/// Names the setting that an assignment changes. An override replaces all of the deck's assignments
/// that have the same target.
std::string target_of(const Assignment& assignment) {
  if (assignment.value.empty()) return assignment.key;
  if (assignment.key == "train.steps" || assignment.key == "train.epochs" ||
      assignment.key == "train.tokens") {
    return "the run's length";
  }
  if (assignment.key != "model.set") return assignment.key;
  const std::string_view value = assignment.value;
  return fmt::format("model.set {}", trim(value.substr(0, value.find('='))));
}

void refuse_repeats(const std::vector<Assignment>& assignments) {
  std::map<std::string, const Assignment*> first_of;
  for (const Assignment& assignment : assignments) {
    const bool adds = find_key(assignment.key).repeatable && assignment.key != "model.set";
    if (adds || assignment.value.empty()) continue;
    const std::string target = target_of(assignment);
    const Assignment& first = *first_of.try_emplace(target, &assignment).first->second;
    if (&first == &assignment) continue;
    const std::string where = first.origin == assignment.origin ? "" : " (" + first.origin + ")";
    if (first.key != assignment.key) {
      refuse("{}: {} is set, but so is {}{}. Keep one", assignment.origin, assignment.key,
             first.key, where);
    }
    refuse("{}: {} was set before{}. Keep one", assignment.origin, target, where);
  }
}

/// A value with a control character could not be written back to deck.ini.
void refuse_control_characters(std::string_view text) {
  const auto is_control = [](unsigned char c) { return c < ' ' && c != '\t'; };
  if (std::ranges::any_of(text, is_control)) refuse("it holds a line break or control character");
}

void assign(Settings& settings, const Assignment& assignment, const fs::path& base) {
  const Key& key = find_key(assignment.key);
  try {
    refuse_control_characters(assignment.value);
    if (!assignment.value.empty()) return key.read(settings, assignment.value, base);
    // An empty shell variable must not quietly choose the learning rate.
    if (key.has_default() || key.name == "optimizer.lr")
      refuse("the value is missing. Leave the key out for its default");
  } catch (const Error& error) {
    refuse("{}: {} = {:.200}: {}", assignment.origin, key.name, assignment.value, error.what());
  }
}

void check_agreement(const Settings& settings) {
  const OptimizerOptions& optimizer = settings.optimizer;
  check_min_lr(optimizer);
  if (optimizer.schedule == LrSchedule::wsd && optimizer.decay_steps == StepSpan{}) {
    refuse("optimizer.schedule = wsd needs optimizer.decay-steps");
  }
  if (settings.model.task) check_mask_rate(settings.data, *settings.model.task);
  check_source_weights(settings.data);
  if (const int64_t batch = settings.train.global_batch;
      batch > 0 && settings.data.batch_ramp.start > batch) {
    refuse("train.batch-ramp starts at {} samples, above train.global-batch ({}). Lower it",
           settings.data.batch_ramp.start, batch);
  }
  // Each skipped sample takes time, so a mistyped range would look like a hang.
  constexpr int64_t most_skipped_samples = 10'000'000'000;
  const StepRange& skip = settings.data.skip_steps;
  if (skip.last - skip.first >
      most_skipped_samples / std::max<int64_t>(settings.train.global_batch, 1)) {
    refuse("data.skip-steps skips more than {} samples. Shorten it", most_skipped_samples);
  }
}

}  // namespace

Settings read_deck(const fs::path& file, const std::vector<Assignment>& overrides) {
  std::vector<Assignment> lines = read_deck_file(file);
  refuse_repeats(lines);
  refuse_repeats(overrides);
  std::set<std::string> replaced;
  for (const Assignment& assignment : overrides) replaced.insert(target_of(assignment));
  Settings in_deck{.checkpoint = {.keep = 0}};
  for (const Assignment& line : lines) {
    if (line.key == "checkpoint.keep") assign(in_deck, line, {});
  }
  std::erase_if(lines, [&](const Assignment& line) {
    return replaced.contains(target_of(line)) || replaced.contains(line.key);
  });

  Settings settings;
  const fs::path here = fs::current_path();
  const fs::path deck_folder = anchor_path((here / file).parent_path().string(), here);
  for (const Assignment& line : lines) assign(settings, line, deck_folder);
  follow_copied_run(settings, deck_folder / file.filename());
  for (const Assignment& assignment : overrides) assign(settings, assignment, here);
  settings.checkpoint.keep_is_overridden = replaced.contains("checkpoint.keep");
  settings.checkpoint.keep_in_deck = in_deck.checkpoint.keep;
  // A run's deck.ini spells out the momentum that was the default for its own optimizer.
  const bool deck_sets_momentum =
      std::ranges::count(lines, "optimizer.momentum", &Assignment::key) > 0 &&
      !(replaced.contains("optimizer.name") && settings.optimizer.momentum == 0 &&
        is_saved_deck(file));
  if (settings.optimizer.name == "muon" && !deck_sets_momentum &&
      !replaced.contains("optimizer.momentum")) {
    settings.optimizer.momentum = muon_default_momentum;
  }
  for (const char* key : layout_keys) {
    const bool is_given =
        replaced.contains(key) || std::ranges::count(lines, key, &Assignment::key) > 0;
    if (settings.automatic.layout && !is_given) settings.automatic.open_keys.insert(key);
  }
  check_agreement(settings);

  // Sorting by KEY applies an object before its fields, and keeps a resume from taking a new order
  // of the lines for a change.
  std::ranges::sort(settings.model.set, {},
                    [](const std::string& entry) { return entry.substr(0, entry.find('=')); });
  if (settings.run.dir.empty()) settings.run.dir = here / "runs" / file.stem();
  settings.data.run_dir = settings.run.dir;
  if (settings.data.cache_folder.empty()) {
    settings.data.cache_folder = default_cache_folder(settings.run);
  }
  return settings;
}

void check_min_lr(const OptimizerOptions& optimizer) {
  if (optimizer.schedule == LrSchedule::constant || !optimizer.lr) return;
  if (optimizer.min_lr <= *optimizer.lr) return;
  refuse("optimizer.min-lr ({}) is above optimizer.lr ({}). Lower it", optimizer.min_lr,
         *optimizer.lr);
}

void check_mask_rate(const DataOptions& data, ModelTask task) {
  if (task == ModelTask::masked || data.mask_rate == DataOptions{}.mask_rate) return;
  refuse("data.mask-rate is set, but only model.task=masked hides tokens. Leave it out");
}

void require_key(const Settings& settings, std::string_view name) {
  const Key& key = find_key(name);
  if (!key.write(settings).empty()) return;
  refuse("{0} is not set. Add it to the deck, or give --{0}={1}", name, key.value_name);
}

void require_model(const Settings& settings) {
  if (settings.run.from.empty()) require_key(settings, "model.path");
}

void require_training_keys(const Settings& settings) {
  require_model(settings);
  require_key(settings, "data.train");
  require_key(settings, "train.global-batch");
  if (!settings.train.steps && !settings.train.epochs && !settings.train.tokens) {
    refuse("the run has no length. Set train.steps, train.epochs or train.tokens");
  }
}

std::vector<std::string> idle_key_notes(const Settings& settings) {
  std::vector<std::string> notes;
  const auto idle_if = [&](bool idle, std::initializer_list<const char*> names, const char* why) {
    for (const char* name : names) {
      const Key& key = find_key(name);
      if (idle && key.write(settings) != key.write(Settings{})) {
        notes.push_back(fmt::format("{} has no effect {}.", name, why));
      }
    }
  };
  const OptimizerKind& optimizer = optimizer_kind(settings.optimizer.name);
  std::set<std::string> unread;
  for (const OptimizerKind& kind : optimizer_kinds())
    unread.insert(kind.keys.begin(), kind.keys.end());
  for (const std::string& key : optimizer.keys) unread.erase(key);
  for (const std::string& key : unread)
    idle_if(true, {key.c_str()}, ("on " + optimizer.name).c_str());
  const LrSchedule schedule = settings.optimizer.schedule;
  idle_if(schedule == LrSchedule::constant && settings.optimizer.lr, {"optimizer.min-lr"},
          "on a constant schedule");
  idle_if(schedule != LrSchedule::wsd, {"optimizer.decay-steps"}, "unless the schedule is wsd");
  idle_if(settings.train.precision != DType::fp16, {"optimizer.loss-scale"}, "outside fp16");
  const Layout& layout = settings.layout;
  const std::set<std::string>& open = settings.automatic.open_keys;
  idle_if(layout.tensor == 1 && !open.contains("parallel.tensor"), {"parallel.tensor-parts"},
          "with parallel.tensor = 1");
  idle_if(layout.context == 1 && !open.contains("parallel.context"),
          {"parallel.context-mode", "parallel.head-groups"}, "with parallel.context = 1");
  idle_if(settings.memory.zero == 0, {"memory.shard-ranks"}, "with memory.zero = 0");
  idle_if(!settings.data.validates(), {"train.eval-every", "train.eval-samples"},
          "without data.valid");
  idle_if(settings.train.eval_every == 0, {"data.valid", "data.valid-fraction"},
          "on training while train.eval-every is 0");
  idle_if(settings.checkpoint.off(), {"checkpoint.keep", "checkpoint.keep-every"},
          "while checkpoint.every is off");
  return notes;
}

}  // namespace weft
