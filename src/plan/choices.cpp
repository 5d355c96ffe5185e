#include "plan/choices.h"

#include <algorithm>
#include <exception>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include "architecture/layout_check.h"

namespace weft {
namespace {

constexpr int64_t most_virtual_stages = 8;
// Micro-batches larger than this are no faster.
constexpr int64_t most_micro_batch = 4096;

constexpr std::string_view searched_keys[] = {
    "parallel.tensor",  "parallel.context",       "parallel.pipeline", "parallel.virtual-stages",
    "parallel.expert",  "parallel.expert-tensor", "train.micro-batch", "memory.zero",
    "memory.recompute", "memory.placement"};

using Values = std::vector<int>;

template <class Field>
Field& field_of(Choice& choice, Field Choice::*member) {
  return choice.*member;
}
int& field_of(Choice& choice, int Layout::*member) { return choice.layout.*member; }

/// Builds the list of choices one key at a time, so that a key's values may depend on earlier keys.
struct Lister {
  const SearchSpace& space;
  std::vector<Choice> choices;

  template <class Field, class Owner, class List>
  void vary(const char* key, Field Owner::*member, const List& values_of) {
    if (space.fixed_keys.contains(key)) return;
    for (const Choice& choice : std::exchange(choices, {})) {
      for (const int64_t value : values_of(choice.layout)) {
        field_of(choices.emplace_back(choice), member) = static_cast<Field>(value);
      }
    }
  }
};

void vary_dense_mesh(Lister& lister, const Job& job, const SearchSpace& space) {
  const ModelConfig& config = job.options.config;
  const int ranks = space.ranks;
  lister.vary("parallel.tensor", &Layout::tensor, [&](const Layout&) {
    return divisors(std::gcd<int64_t>(ranks, config.heads), job.machine.ranks_per_node);
  });
  lister.vary("parallel.context", &Layout::context, [&](const Layout& layout) {
    return divisors(std::gcd<int64_t>(ranks, config.heads) / layout.tensor, ranks);
  });
  lister.vary("parallel.pipeline", &Layout::pipeline, [&](const Layout& layout) {
    return divisors(ranks / layout.tensor / layout.context, std::ssize(config.layers));
  });
  for (Choice& choice : lister.choices) {
    Layout& layout = choice.layout;
    layout.data = ranks / layout.tensor / layout.context / layout.pipeline;
  }
  // complete_layout() knows the model's own rules, but is slow, so it is asked last.
  std::erase_if(lister.choices, [&](const Choice& choice) {
    const Layout& mesh = choice.layout;
    if (mesh.data == 0 || space.global_batch % mesh.data != 0) return true;
    try {
      complete_layout(config, {mesh.pipeline, 1, mesh.context, mesh.tensor}, ranks);
      return false;
    } catch (const Error&) {
      return true;
    }
  });
}

void vary_experts(Lister& lister, const Job& job) {
  const int64_t experts = job.options.config.moe.experts;
  const auto most_of = [&](const Layout& layout) {
    return experts == 0 ? 1 : std::gcd<int64_t>(layout.stage_ranks(), experts);
  };
  lister.vary("parallel.expert", &Layout::expert,
              [&](const Layout& layout) { return divisors(most_of(layout)); });
  // Expert-tensor parallelism multiplies the traffic, so it is tried only when expert parallelism
  // is at its maximum.
  lister.vary("parallel.expert-tensor", &Layout::expert_tensor, [&](const Layout& layout) {
    if (experts == 0 || layout.expert < most_of(layout)) return Values{1};
    return divisors(layout.stage_ranks() / layout.expert, job.machine.ranks_per_node);
  });
  std::erase_if(lister.choices, [&](const Choice& choice) {
    const Layout& layout = choice.layout;
    return most_of(layout) % layout.expert != 0 ||
           layout.stage_ranks() / layout.expert % layout.expert_tensor != 0 ||
           (experts == 0 && layout.expert_tensor > 1);
  });
}

/// Only the model knows its matrices' shapes, so one is built for each distinct choice. If fp8
/// refuses all of them, the first refusal is rethrown.
void drop_shapes_that_fp8_refuses(std::vector<Choice>& choices, const Job& job,
                                  int64_t global_batch) {
  std::map<std::tuple<int, int, int64_t>, bool> refused;
  std::exception_ptr first_refusal;
  std::erase_if(choices, [&](const Choice& choice) {
    const auto [entry, is_new] =
        refused.try_emplace({choice.layout.tensor, choice.layout.context, choice.micro_batch});
    if (!is_new) return entry->second;
    EngineOptions options = job.options;
    apply(choice, global_batch, options);
    options.layout.pipeline = options.layout.virtual_stages = 1;
    Device device({.dry = true});
    CountingNetwork network(0);
    try {
      const ModelContext context = make_context(options, 0, device, network);
      const Model model(context);
    } catch (const Error& error) {
      if (error.code() != ExitCode::bad_input) throw;
      if (!first_refusal) first_refusal = std::current_exception();
      entry->second = true;
    }
    return entry->second;
  });
  if (choices.empty() && first_refusal) std::rethrow_exception(first_refusal);
}

}  // namespace

void apply(const Choice& choice, int64_t global_batch, EngineOptions& options) {
  options.layout = choice.layout;
  options.micro_batch = choice.micro_batch;
  options.set_global_batch(global_batch);
  options.memory.zero = choice.zero;
  options.memory.recompute = choice.recompute;
  options.memory.placement = choice.placement;
}

std::vector<KeyValue> keys_of(const Choice& choice, const ModelConfig& config) {
  const Settings settings{
      .train = {.micro_batch = choice.micro_batch},
      .layout = choice.layout,
      .memory = {
          .zero = choice.zero, .placement = choice.placement, .recompute = choice.recompute}};
  std::vector<KeyValue> values;
  for (const std::string_view name : searched_keys) {
    if (config.moe.experts == 0 && name.starts_with("parallel.expert")) continue;
    const Key& key = find_key(name);
    values.push_back({&key, key.write(settings).at(0)});
  }
  return values;
}

std::vector<std::string> overrides_of(const Choice& choice, const ModelConfig& config) {
  std::vector<std::string> words;
  for (const auto& [key, value] : keys_of(choice, config)) {
    words.push_back(fmt::format("--{}={}", key->name, value));
  }
  return words;
}

bool is_searched(const std::string& key) {
  return std::ranges::find(searched_keys, key) != std::end(searched_keys);
}

std::vector<Choice> list_choices(const Job& job, const SearchSpace& space) {
  const int64_t layers = std::ssize(job.options.config.layers);
  const MemoryOptions& memory = job.options.memory;
  Lister lister{space,
                {{job.options.layout, job.options.micro_batch, memory.zero, memory.recompute,
                  memory.placement}}};
  vary_dense_mesh(lister, job, space);
  vary_experts(lister, job);
  lister.vary("parallel.virtual-stages", &Layout::virtual_stages, [&](const Layout& layout) {
    Values all(layout.pipeline == 1 ? 1 : std::min(layers / layout.pipeline, most_virtual_stages));
    std::iota(all.begin(), all.end(), 1);
    return all;
  });
  lister.vary("train.micro-batch", &Choice::micro_batch, [&](const Layout& layout) {
    return divisors(space.global_batch / layout.data, most_micro_batch);
  });
  std::erase_if(lister.choices, [&](const Choice& choice) {
    return choice.layout.virtual_stages > layers / choice.layout.pipeline ||
           space.global_batch / choice.layout.data % choice.micro_batch != 0;
  });
  if (job.options.fp8) drop_shapes_that_fp8_refuses(lister.choices, job, space.global_batch);
  lister.vary("memory.recompute", &Choice::recompute, [](const Layout&) {
    return Values{0, 1, 2};
  });
  // ZeRO 0 is never tried, because it communicates as much as ZeRO 1 and needs more memory.
  lister.vary("memory.zero", &Choice::zero, [&](const Layout& layout) {
    return higher_zero_saves_memory(layout, memory.placement) ? Values{1, 2, 3} : Values{1};
  });
  return std::move(lister.choices);
}

}  // namespace weft
