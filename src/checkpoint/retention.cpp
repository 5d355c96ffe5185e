#include "checkpoint/retention.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "io/file.h"

namespace weft {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossHistory::Baseline, lowest, margin, last_good, steps_above)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossHistory::Validation, step, loss)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossHistory, count, last, smoothed, noise, baselines, best,
                                   last_validated, failed)

namespace {

constexpr const char* history_record = "loss history";
/// The deck file's checkpoint.keep, which the command line may have overridden.
constexpr const char* deck_keep_record = "keep in the deck file";

constexpr int64_t smoothed_steps = 4;
constexpr int64_t noise_steps = 20;
/// A rise of less than this, about a tenth of the perplexity, is no divergence.
constexpr double least_margin = 0.1;
constexpr int64_t steps_to_new_baseline = 200;
/// Each baseline can keep one checkpoint.
constexpr size_t most_baselines = 3;

int64_t keep_of_deck(const std::string& deck) {
  constexpr std::string_view key = "\nkeep = ";
  const size_t at = deck.find(key);
  return at == deck.npos ? 0 : std::stoll(deck.substr(at + key.size()));
}

}  // namespace

LossHistory LossHistory::of(const CheckpointState& state) {
  const auto record = state.records.find(history_record);
  if (record == state.records.end()) return {};
  return nlohmann::json::parse(record->second).get<LossHistory>();
}

LossHistory LossHistory::resumed(const CheckpointState& state,
                                 const std::filesystem::path& run_dir) {
  const auto is_missing = [&](int64_t step) {
    return !path_exists(checkpoint_folder(run_dir, step));
  };
  if (is_missing(state.step)) return {};
  LossHistory history = of(state);
  history.failed = false;
  for (auto& entry : history.best) {
    std::erase_if(entry.second, [&](const Validation& one) { return is_missing(one.step); });
  }
  return history;
}

void LossHistory::record_in(CheckpointState& state) const {
  state.records[history_record] = nlohmann::json(*this).dump();
}

void LossHistory::add_training_loss(int64_t step, double loss) {
  if (!std::isfinite(loss)) return;
  if (++count == 1) last = loss;
  smoothed += (loss - smoothed) / static_cast<double>(std::min(count, smoothed_steps));
  noise += (std::abs(loss - last) - noise) /
           static_cast<double>(std::clamp<int64_t>(count - 1, 1, noise_steps));
  // The last two losses show a jump at once, and the smoothed loss is not misled by one easy batch.
  const double level = std::max(smoothed, (std::exchange(last, loss) + loss) / 2);

  if (baselines.empty() ||
      (baselines.back().steps_above > steps_to_new_baseline && baselines.size() < most_baselines)) {
    baselines.push_back({.lowest = smoothed, .last_good = step - 1});
  }
  for (size_t index = 0; index < baselines.size(); ++index) {
    Baseline& baseline = baselines[index];
    // The noise of a diverging run must not widen the margin, so only a new low sets it.
    if (smoothed <= baseline.lowest || count <= smoothed_steps) {
      baseline.lowest = std::min(baseline.lowest, smoothed);
      baseline.margin = least_margin + std::min(3 * noise, baseline.lowest / 3);
    }
    if (level > baseline.lowest + baseline.margin) {
      ++baseline.steps_above;
      continue;
    }
    baseline.steps_above = 0;
    if (loss <= baseline.lowest + baseline.margin / 2) baseline.last_good = step - 1;
    baselines.resize(index + 1);
  }
}

void LossHistory::add_validation_loss(const std::string& validation_set, int64_t step,
                                      double loss) {
  if (std::exchange(last_validated, step) == step) return;
  std::vector<Validation>& steps = best[validation_set];
  if (!steps.empty() && loss > steps.front().loss) return;
  // The previous best stays in the list, in case this save fails.
  steps.resize(std::min<size_t>(steps.size(), 1));
  steps.insert(steps.begin(), {step, loss});
}

std::optional<int64_t> LossHistory::step_before_rise() const {
  std::optional<int64_t> step;
  for (const Baseline& baseline : baselines) {
    if (baseline.steps_above > 0) step = baseline.last_good;
  }
  return step;
}

std::vector<PublishedCheckpoint> expendable_checkpoints(
    const std::vector<PublishedCheckpoint>& newest_first, const CheckpointOptions& options,
    const CheckpointState& newest) {
  const LossHistory history = LossHistory::of(newest);
  if (history.failed || newest_first.empty()) return {};
  std::set<int64_t> staying;
  for (const auto& [validation_set, validations] : history.best) {
    for (const LossHistory::Validation& validation : validations) {
      if (std::ranges::count(newest_first, validation.step, &PublishedCheckpoint::step) == 0)
        continue;
      staying.insert(validation.step);
      break;
    }
  }
  for (const LossHistory::Baseline& baseline : history.baselines) {
    if (baseline.steps_above == 0) continue;
    // If none is old enough, the oldest is the nearest to the good weights.
    const auto is_good = [&](const auto& one) { return one.step <= baseline.last_good; };
    staying.insert(std::find_if(newest_first.begin(), newest_first.end() - 1, is_good)->step);
  }

  std::vector<PublishedCheckpoint> expendable;
  for (auto age = std::max<int64_t>(options.keep, 1); age < std::ssize(newest_first); ++age) {
    const PublishedCheckpoint& old = newest_first[age];
    if (!staying.contains(old.step) && !options.is_milestone(old.step)) expendable.push_back(old);
  }
  return expendable;
}

CheckpointOptions with_inherited_keep(CheckpointOptions options, const CheckpointState& saved,
                                      const std::filesystem::path& run_dir) {
  if (options.keep_is_overridden || !path_exists(checkpoint_folder(run_dir, saved.step))) {
    return options;
  }
  const int64_t before = keep_of_deck(saved.deck);
  const auto record = saved.records.find(deck_keep_record);
  const int64_t in_deck = options.keep_in_deck;
  const int64_t in_deck_before =
      record == saved.records.end() ? in_deck : std::stoll(record->second);
  // The run's own deck.ini holds the value in effect, so starting from it is no edit.
  if (in_deck != 0 && in_deck != in_deck_before && in_deck != before) return options;
  options.keep = std::max(options.keep, before);
  options.keep_in_deck = in_deck_before;
  return options;
}

void record_keep(const CheckpointOptions& options, CheckpointState& state) {
  state.records[deck_keep_record] = std::to_string(options.keep_in_deck);
}

}  // namespace weft
