#include "data/position.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "io/json_file.h"

namespace weft {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StepRange, first, last)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(InheritedOrder, shuffle, seed, until)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MixedSource, name, fingerprint, samples, weight, window, taken,
                                   taken_here, inherited)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Mixture, sources, resting, one_after_another, takes_every_row,
                                   shuffle, seed, steps, samples, skipped)

namespace {

/// Lists the active sources, and then the resting ones.
std::vector<MixedSource> all_sources(const Mixture& mixture) {
  std::vector<MixedSource> all = mixture.sources;
  all.insert(all.end(), mixture.resting.begin(), mixture.resting.end());
  return all;
}

/// Finds each source of `now` in `known`. Content is matched before names, because folders move.
std::vector<std::optional<size_t>> recognise(const std::vector<MixedSource>& known,
                                             const std::vector<MixedSource>& now) {
  std::vector<std::optional<size_t>> found(now.size());
  std::vector<bool> claimed(known.size());
  const auto match_by = [&](bool content, bool name) {
    for (size_t i = 0; i < now.size(); ++i) {
      for (size_t k = 0; k < known.size() && !found[i]; ++k) {
        if (claimed[k] || (content && known[k].fingerprint != now[i].fingerprint) ||
            (name && known[k].name != now[i].name)) {
          continue;
        }
        found[i] = k;
        claimed[k] = true;
      }
    }
  };
  match_by(true, true);
  match_by(true, false);
  match_by(false, true);
  return found;
}

bool same_order(const Mixture& one, const Mixture& other) {
  return one.shuffle == other.shuffle && (!one.shuffle || one.seed == other.seed);
}

/// Converts a count of samples taken to a new sequence length, keeping the number of tokens.
int64_t taken_in_new_windows(const MixedSource& before, const MixedSource& now) {
  if (before.window == 0 || now.window == 0 || before.window == now.window) return before.taken;
  const int64_t into_epoch = divide_up(before.taken % before.samples * before.window, now.window);
  return before.taken / before.samples * now.samples + std::min(into_epoch, now.samples);
}

}  // namespace

std::string save_position(const Mixture& mixture) {
  // Invalid bytes are replaced, because a path need not be UTF-8.
  return nlohmann::json(mixture).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Mixture parse_position(const std::string& text, int64_t global_batch) {
  constexpr const char* name = "the checkpoint's data position";
  if (text.empty()) {
    refuse(
        "the checkpoint has no data position, since no run of weft led to it. Name it only in "
        "model.path.");
  }
  Mixture mixture;
  try {
    // Checkpoint format 1 lacks these fields. Its batches were all full.
    nlohmann::json values = parse_json(text, name);
    values.emplace("samples", values.at("steps").get<int64_t>() * global_batch);
    values.emplace("takes_every_row", false);
    for (const char* list : {"sources", "resting"}) {
      for (nlohmann::json& source : values.at(list)) source.emplace("inherited", InheritedOrder{});
    }
    values.get_to(mixture);
  } catch (const nlohmann::json::exception& error) {
    refuse("{} cannot be read: {}", name, error.what());
  }
  for (const MixedSource& source : all_sources(mixture)) {
    if (source.samples <= 0 || source.taken < 0 || source.taken_here < 0) {
      refuse("{} has impossible counts for {}.", name, source.name);
    }
  }
  return mixture;
}

Mixture for_new_run(Mixture saved, const Mixture& now) {
  for (auto* sources : {&saved.sources, &saved.resting}) {
    for (MixedSource& source : *sources) {
      if (same_order(saved, now) || source.taken < source.inherited.until) continue;
      source.inherited = {saved.shuffle, saved.seed, round_up(source.taken, source.samples)};
    }
  }
  saved.steps = saved.samples = 0;
  saved.skipped = {};
  return saved;
}

std::vector<std::string> carry_over(const Mixture& saved, Mixture& now) {
  const std::vector<MixedSource> known = all_sources(saved);
  const auto found = recognise(known, now.sources);
  bool same_mixture = saved.sources.size() == now.sources.size() &&
                      saved.one_after_another == now.one_after_another;
  for (size_t i = 0; i < now.sources.size(); ++i) {
    same_mixture = same_mixture && found[i] == i && known[i].weight == now.sources[i].weight;
  }

  std::vector<std::string> notes;
  for (size_t i = 0; i < now.sources.size(); ++i) {
    MixedSource& source = now.sources[i];
    source.taken_here = same_mixture ? known[i].taken_here : 0;
    source.taken = found[i] ? taken_in_new_windows(known[*found[i]], source) : 0;
    if (!found[i]) {
      notes.push_back(fmt::format("{} is new, and starts at its first sample", source.name));
      continue;
    }
    const MixedSource& before = known[*found[i]];
    const bool resized = before.samples != source.samples;
    const bool inherits = before.taken < before.inherited.until;
    if (inherits && !resized) {
      source.inherited = before.inherited;
      notes.push_back(fmt::format(
          "{} finishes its epoch in the order of data.continue-from, so that no sample repeats",
          source.name));
    } else if (before.taken % before.samples != 0 &&
               (inherits || !same_order(saved, now) || (now.shuffle && resized))) {
      notes.push_back(fmt::format(
          "{} goes on in another order, since the seed, data.shuffle or its number of samples "
          "has changed; this epoch may repeat samples",
          source.name));
    }
  }
  now.resting.clear();
  for (size_t k = 0; k < known.size(); ++k) {
    if (std::ranges::count(found, std::optional(k)) == 0) now.resting.push_back(known[k]);
  }
  now.steps = saved.steps;
  now.samples = saved.samples;
  now.skipped = saved.skipped;
  return notes;
}

}  // namespace weft
