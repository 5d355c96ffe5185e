#include "train/reference_scores.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "architecture/inventory.h"
#include "base/clock.h"
#include "base/units.h"
#include "checkpoint/open_model.h"
#include "io/hash.h"
#include "train/model_tuning.h"

namespace weft {
namespace {

constexpr double seconds_between_scoring_notes = 30;

/// One pair in a file of reference scores. The check shows a record that a crash left unwritten.
struct ScoreRecord {
  int64_t key = 0;
  float margin = 0;
  uint32_t check = 0;

  uint32_t expected_check() const {
    return static_cast<uint32_t>(hash_bytes(bytes_of(this).substr(0, sizeof key + sizeof margin)));
  }
};
static_assert(sizeof(ScoreRecord) == 16);

void append_record(std::string& bytes, int64_t key, float margin) {
  ScoreRecord record{key, margin};
  record.check = record.expected_check();
  bytes += bytes_of(&record);
}

}  // namespace

ReferenceScorer::ReferenceScorer(World& world, Engine& engine, std::function<void()> before_scoring)
    : world_(world),
      engine_(engine),
      margins_(engine.references()),
      before_scoring_(std::move(before_scoring)) {}

std::string ReferenceScorer::add_records(std::string_view bytes) {
  std::string added;
  for (ScoreRecord record; bytes.size() >= sizeof record; bytes.remove_prefix(sizeof record)) {
    std::memcpy(&record, bytes.data(), sizeof record);
    if (record.check != record.expected_check()) continue;
    if (margins_.by_key.emplace(record.key, record.margin).second) added += bytes_of(&record);
  }
  return added;
}

void ReferenceScorer::add_saved(const std::string& bytes) { add_records(world_.broadcast(bytes)); }

void ReferenceScorer::keep_journal(const std::filesystem::path& path, int64_t reference) {
  std::string header;
  append_record(header, reference, 0);
  std::string earlier;
  world_.agree([&] {
    if (world_.rank() != 0) return;
    File file(path, File::Mode::create);
    const int64_t whole = file.size() - file.size() % std::ssize(header);
    earlier = file.read_up_to(whole);
    if (!earlier.starts_with(header)) earlier = header;
    file.resize(std::ssize(earlier));
    file.write(0, header);
    earlier.erase(0, header.size());
    journal_.emplace(path, File::Mode::append);
  });
  add_saved(earlier);
}

void ReferenceScorer::cover(const TrainingStream& stream, int64_t steps,
                            const std::function<bool()>& should_stop) {
  const std::function<Batch()> next = stream.preview();
  for (int64_t step = 0; step < steps; ++step) cover(agreed(world_, next), should_stop);
}

void ReferenceScorer::cover(const ValidationSet& set, const std::function<bool()>& should_stop) {
  const BatchShare share = engine_.options().share(engine_.mesh().data_rank());
  for (size_t source = 0; source < set.sources().size(); ++source) {
    if (set.sources()[source].is_multiple_choice()) continue;
    for (int64_t first = 0; first < set.count(source);) {
      const auto [batch, taken] = agreed(world_, [&] { return set.read(source, first, share); });
      cover(batch, should_stop);
      first += taken;
    }
  }
}

// A whole batch is scored as training will pack it, so the first step's rewards are exactly 0, and
// a job that goes on after a kill rounds each score as an unbroken one would.
void ReferenceScorer::cover(const Batch& batch, const std::function<bool()>& should_stop) {
  std::vector<int64_t> keys;
  for (int64_t sample = 0; sample < batch.samples && batch.has_pairs; ++sample) {
    keys.push_back(pair_key(batch, sample));
  }
  const auto is_new = [&](int64_t key) { return !margins_.by_key.contains(key); };
  if (!world_.any(std::ranges::any_of(keys, is_new))) return;
  const auto scored = [&] { return format_count(std::ssize(margins_.by_key), "pair"); };
  if (!std::exchange(has_scored_, true)) {
    before_scoring_();
    say(world_, "scoring the pairs with the starting model, which is the reference");
    last_note_ = std::chrono::steady_clock::now();
  } else if (world_.any(should_stop && should_stop())) {
    throw AgreedError(ExitCode::stopped_early,
                      fmt::format("stopped after scoring {} with the reference. Run the same "
                                  "command to go on.",
                                  scored()));
  }

  const std::vector<float> margins = engine_.score(batch).margins;
  const Mesh& mesh = engine_.mesh();
  const bool reports = mesh.stage() + 1 == mesh.layout().pipeline && mesh.tensor_rank() == 0 &&
                       mesh.context_rank() == 0;
  std::string own;
  world_.agree([&] {
    for (size_t sample = 0; sample < keys.size() && reports; ++sample) {
      if (!std::isfinite(margins[sample])) {
        fail(
            "the reference gives a pair the score {}. Check the weights, or try a wider "
            "train.precision",
            margins[sample]);
      }
      append_record(own, keys[sample], margins[sample]);
    }
  });
  std::string added;
  for (const std::string& records : world_.gather(own)) added += add_records(records);
  world_.agree([&] {
    if (journal_) journal_->append(added);
  });
  if (seconds_since(last_note_) < seconds_between_scoring_notes) return;
  say(world_, fmt::format("        {} so far", scored()));
  last_note_ = std::chrono::steady_clock::now();
}

std::string ReferenceScorer::finish() {
  margins_.is_complete = true;
  std::vector<std::pair<int64_t, float>> sorted(margins_.by_key.begin(), margins_.by_key.end());
  std::ranges::sort(sorted);
  say(world_, fmt::format("pairs   {} {} a reference score", format_count(std::ssize(sorted)),
                          sorted.size() == 1 ? "has" : "have"));
  std::string bytes;
  for (const auto& [key, margin] : sorted) append_record(bytes, key, margin);
  return bytes;
}

void load_reference(World& world, Engine& engine, const std::filesystem::path& path,
                    const ModelOptions& deck) {
  engine.device().synchronize();
  world.agree([&] {
    const ModelConfig& config = engine.options().config;
    ModelFiles files = open_model(path, deck.variant);
    // Another adapter is merged, and the engine's own then starts anew, which changes nothing.
    if (files.adapter && !has_same_shape(files.adapter->settings, config.adapters)) {
      files.adapter.reset();
    }
    const ModelOptions options = options_for_scoring(deck, files);
    OpenModel reference(std::move(files), options);
    reference.config.adapters = config.adapters;
    if (named_tensors(reference.config) != named_tensors(config)) {
      refuse("{} cannot be the reference, because its tensors differ from the model's",
             path.string());
    }
    load_weights(engine, reference);
  });
  engine.store().share_weights();
}

}  // namespace weft
