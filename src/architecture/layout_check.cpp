#include "architecture/layout_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <vector>

namespace weft {
namespace {

constexpr size_t suggestions = 3;

bool either_divides(int64_t a, int64_t b) { return a % b == 0 || b % a == 0; }

bool suits_ulysses(const ModelConfig& config, const Layout& layout) {
  const int64_t ranks = int64_t{layout.tensor} * layout.context;
  return config.heads % ranks == 0 && either_divides(config.kv_heads, ranks);
}

std::optional<std::string> expert_obstacle(const MoeConfig& moe, int ranks, const Layout& layout) {
  if (moe.experts == 0 && layout.dispatch_ranks() > 1) {
    return "parallel.expert and parallel.expert-tensor distribute experts, and this model has none";
  }
  if (moe.experts % layout.expert != 0) {
    return fmt::format("parallel.expert is {}, which does not divide {} experts", layout.expert,
                       moe.experts);
  }
  if (const int stage_ranks = ranks / layout.pipeline; stage_ranks % layout.dispatch_ranks() != 0) {
    return fmt::format(
        "parallel.expert x parallel.expert-tensor is {} x {}, which does not divide the {} rank{} "
        "of a pipeline stage",
        layout.expert, layout.expert_tensor, stage_ranks, stage_ranks == 1 ? "" : "s");
  }
  return std::nullopt;
}

std::optional<std::string> obstacle(const ModelConfig& config, int ranks, const Layout& layout) {
  const int64_t head_ranks = int64_t{layout.tensor} * layout.context;
  if (head_ranks > ranks || ranks % (head_ranks * layout.pipeline) != 0) {
    return fmt::format(
        "parallel.tensor x parallel.context x parallel.pipeline is {} x {} x {}, which does not "
        "divide the {} rank{} of this job",
        layout.tensor, layout.context, layout.pipeline, ranks, ranks == 1 ? "" : "s");
  }
  if (std::ranges::any_of(config.layers, &LayerConfig::has_delta_net)) {
    if (layout.context > 1) {
      return "parallel.context splits sequences, and this model's Gated DeltaNet needs whole ones";
    }
    if (config.delta_net.key_heads % layout.tensor != 0) {
      return fmt::format(
          "parallel.tensor is {}, which does not divide the Gated DeltaNet's {} key heads",
          layout.tensor, config.delta_net.key_heads);
    }
  }
  if (config.heads % layout.tensor != 0) {
    return fmt::format("parallel.tensor is {}, which does not divide {} heads", layout.tensor,
                       config.heads);
  }
  if (!either_divides(config.kv_heads, layout.tensor)) {
    return fmt::format(
        "{} KV heads can be neither sharded nor replicated evenly with parallel.tensor={}",
        config.kv_heads, layout.tensor);
  }
  if (layout.context_mode == ContextMode::ulysses && !suits_ulysses(config, layout)) {
    return fmt::format(
        "Ulysses cannot divide {} heads and {} KV heads among parallel.tensor x parallel.context = "
        "{} ranks, but parallel.context-mode=ring takes any number",
        config.heads, config.kv_heads, head_ranks);
  }
  const int64_t total = int64_t{layout.pipeline} * layout.virtual_stages;
  if (total > std::ssize(config.layers)) {
    return fmt::format(
        "parallel.pipeline x parallel.virtual-stages is {}, but the model has only {} layers",
        total, config.layers.size());
  }
  return expert_obstacle(config.moe, ranks, layout);
}

/// Returns one candidate for each valid mesh, with the other keys as close as possible to `wanted`.
std::vector<Layout> working_candidates(const ModelConfig& config, int ranks, const Layout& wanted) {
  std::vector<Layout> found;
  for (const int tensor : divisors(ranks)) {
    for (const int context : divisors(ranks / tensor)) {
      for (const int pipeline : divisors(ranks / tensor / context)) {
        const int data = ranks / tensor / context / pipeline;
        const int64_t virtual_stages =
            std::clamp<int64_t>(std::ssize(config.layers) / pipeline, 1, wanted.virtual_stages);
        Layout next{pipeline, data, context, tensor, narrow(virtual_stages)};
        next.context_mode = wanted.context_mode;
        if (!obstacle(config, ranks, next)) found.push_back(next);
      }
    }
  }
  return found;
}

/// Combines each of `meshes` with each valid way to shard the experts among a stage's ranks.
std::vector<Layout> with_expert_layouts(const MoeConfig& moe, int ranks,
                                        const std::vector<Layout>& meshes) {
  std::vector<Layout> found;
  for (Layout next : meshes) {
    for (const int expert : divisors(next.stage_ranks())) {
      for (const int expert_tensor : divisors(next.stage_ranks() / expert)) {
        next.expert = expert;
        next.expert_tensor = expert_tensor;
        if (!expert_obstacle(moe, ranks, next)) found.push_back(next);
      }
    }
  }
  return found;
}

struct Change {
  double distance = 0;
  std::string overrides;
};

Change change_between(const Layout& from, const Layout& to) {
  Change change;
  const auto compare = [&](const char* key, int64_t before, int64_t after) {
    if (before == after) return;
    change.distance += std::abs(std::log(static_cast<double>(after) / static_cast<double>(before)));
    change.overrides += fmt::format(" --{}={}", key, after);
  };
  compare("parallel.tensor", from.tensor, to.tensor);
  compare("parallel.context", from.context, to.context);
  compare("parallel.pipeline", from.pipeline, to.pipeline);
  compare("parallel.virtual-stages", from.virtual_stages, to.virtual_stages);
  compare("parallel.expert", from.expert, to.expert);
  compare("parallel.expert-tensor", from.expert_tensor, to.expert_tensor);
  return change;
}

}  // namespace

std::vector<int> divisors(int64_t count, int64_t most) {
  std::vector<int> found;
  for (int divisor = 1; divisor <= std::min(count, most); ++divisor) {
    if (count % divisor == 0) found.push_back(divisor);
  }
  return found;
}

Layout with_context_mode(const ModelConfig& config, Layout layout) {
  if (layout.context_mode != ContextMode::automatic) return layout;
  layout.context_mode = suits_ulysses(config, layout) ? ContextMode::ulysses : ContextMode::ring;
  return layout;
}

Layout complete_layout(const ModelConfig& config, Layout wanted, int ranks) {
  const std::optional<std::string> cause = obstacle(config, ranks, wanted);
  if (!cause) {
    wanted.data = ranks / (wanted.pipeline * wanted.context * wanted.tensor);
    return wanted;
  }
  std::vector<Change> changes;
  for (const Layout& candidate :
       with_expert_layouts(config.moe, ranks, working_candidates(config, ranks, wanted))) {
    changes.push_back(change_between(wanted, candidate));
  }
  if (changes.empty()) refuse("{}. No layout fits this model; start fewer ranks.", *cause);
  std::stable_sort(changes.begin(), changes.end(),
                   [](const Change& a, const Change& b) { return a.distance < b.distance; });
  changes.resize(std::min(changes.size(), suggestions));
  std::string cures;
  for (const Change& change : changes) cures += "\n " + change.overrides;
  refuse("{}. The nearest layouts that work:{}", *cause, cures);
}

}  // namespace weft
