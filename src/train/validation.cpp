#include "train/validation.h"

#include <nlohmann/json.hpp>

#include "data/multiple_choice.h"
#include "engine/step.h"
#include "io/utf8.h"

namespace weft {
namespace {

NamedValues means_of_choices(const ChoiceTally& tally) {
  const auto items = static_cast<double>(tally.items);
  return {{"loss", tally.loss / static_cast<double>(tally.tokens)},
          {"accuracy", static_cast<double>(tally.right) / items},
          {"accuracy_norm", static_cast<double>(tally.right_norm) / items}};
}

class Validator {
 public:
  Validator(World& world, Engine& engine, const ValidationSet& set,
            const std::function<bool()>& interrupted)
      : world_(world),
        engine_(engine),
        set_(set),
        interrupted_(interrupted),
        share_(engine.options().share(engine.mesh().data_rank())) {}

  std::optional<Score> run() {
    Score score;
    for (size_t index = 0; index < set_.sources().size(); ++index) {
      const Source& source = set_.sources()[index];
      const std::optional<Score> part =
          source.is_multiple_choice() ? score_choices(index) : score_samples(index);
      if (!part) return std::nullopt;
      if (part->tokens > 0) score.sources.emplace_back(source.name(), part->means);
    }
    Score all = mean_of(all_samples_);
    if (all_choices_.items > 0) {
      if (all.tokens == 0) all = {.tokens = all_choices_.tokens};
      all.means.merge(means_of_choices(all_choices_));
    }
    all.sources = std::move(score.sources);
    return all;
  }

 private:
  /// This rank's part of some batches.
  struct Totals {
    BatchCounts counts;
    PassSums sums;
  };

  std::optional<Score> score_samples(size_t source) {
    Totals totals;
    for (int64_t first = 0; first < set_.count(source);) {
      if (interrupted_()) return std::nullopt;
      Batch batch;
      world_.agree([&] {
        int64_t taken = 0;
        std::tie(batch, taken) = set_.read(source, first, share_);
        first += taken;
        check_token_types(engine_.options().config, batch);
      });
      const PassSums pass = engine_.score(batch);
      for (Totals* into : {&totals, &all_samples_}) {
        into->counts.add(batch);
        for (const auto& [name, sum] : pass.named) into->sums.named[name] += sum;
      }
    }
    return mean_of(totals);
  }

  Score mean_of(const Totals& totals) {
    const BatchCounts counts = sum_counts(world_, engine_.options().layout, totals.counts);
    Score score{sum_metrics(world_, engine_.options(), totals.sums, counts), counts.labelled};
    score.means.erase("grad_norm");
    return score;
  }

  std::optional<Score> score_choices(size_t source) {
    constexpr int64_t items_at_once = 4096;
    ChoiceTally tally;
    for (int64_t first = 0; first < set_.count(source); first += items_at_once) {
      std::vector<Choices> items;
      world_.agree([&] { items = set_.read_choices(source, first, items_at_once); });
      const std::optional<std::vector<double>> losses = losses_of(items);
      if (!losses) return std::nullopt;
      std::span rest(*losses);
      for (const Choices& item : items) {
        tally.add(item, rest.first(item.choices.size()));
        rest = rest.subspan(item.choices.size());
      }
    }
    all_choices_ += tally;
    return Score{means_of_choices(tally), tally.tokens};
  }

  /// Returns the summed loss of every choice, item after item.
  std::optional<std::vector<double>> losses_of(const std::vector<Choices>& items) {
    std::vector<const Sequence*> choices;
    for (const Choices& item : items) {
      for (const Sequence& choice : item.choices) choices.push_back(&choice);
    }
    std::vector<double> losses(choices.size());
    for (int64_t first = 0; first < std::ssize(choices);) {
      if (interrupted_()) return std::nullopt;
      const auto [batch, taken] = pack_choices(std::span(choices).subspan(first), share_);
      const std::vector<double> own = engine_.sequence_losses(batch);
      for (size_t row = 0; row < own.size(); ++row) {
        losses[first + batch.deal.samples[row]] = own[row];
      }
      first += taken;
    }
    world_.sum(losses);
    return losses;
  }

  World& world_;
  Engine& engine_;
  const ValidationSet& set_;
  const std::function<bool()>& interrupted_;
  BatchShare share_;
  Totals all_samples_;
  ChoiceTally all_choices_;
};

}  // namespace

nlohmann::ordered_json Score::sources_as_json() const {
  auto object = nlohmann::ordered_json::object();
  // A path need not be UTF-8, but JSON must.
  for (const auto& [name, values] : sources) object[as_valid_utf8(name)] = values;
  return object;
}

std::optional<Score> validate(World& world, Engine& engine, const ValidationSet& set,
                              const std::function<bool()>& interrupted) {
  return Validator(world, engine, set, interrupted).run();
}

}  // namespace weft
