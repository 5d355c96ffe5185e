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
// A ring attends to shorter slices than this too slowly to be worth trying.
constexpr int64_t least_ring_tokens = 1024;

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
    Values sizes = divisors(ranks / layout.tensor);
    std::erase_if(sizes, [&](int size) {
      return config.heads % (layout.tensor * size) != 0 &&
             job.options.sequence_length / size < least_ring_tokens;
    });
    return sizes;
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
    Layout mesh = choice.layout;
    mesh.virtual_stages = mesh.expert = mesh.expert_tensor = 1;
    if (mesh.data == 0) return true;
    try {
      complete_layout(config, mesh, ranks);
      return false;
    } catch (const Error&) {
      return true;
    }
  });
}

void vary_sharding(Lister& lister, const Job& job) {
  const int ranks_per_node = job.machine.ranks_per_node;
  lister.vary(shard_ranks_key, &Choice::shard_ranks, [&](const Layout& layout) {
    const int on_a_node = ranks_per_node / layout.tensor;
    const bool is_hybrid = ranks_per_node % layout.tensor == 0 && on_a_node > 1 &&
                           layout.data * layout.context > on_a_node;
    return is_hybrid ? Values{0, on_a_node} : Values{0};
  });
  std::erase_if(lister.choices, [](const Choice& choice) {
    const int replicas = choice.layout.data * choice.layout.context;
    return choice.shard_ranks > 0 && choice.shard_ranks < replicas &&
           replicas % choice.shard_ranks != 0;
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
      const bool packs_all = options.packs && (options.packs_validation || !job.duties.validates);
      if (!packs_all) require_fp8_rows(context.rows);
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

Choice choice_of(const EngineOptions& options) {
  const MemoryOptions& memory = options.memory;
  return {options.layout,   options.micro_batch, memory.zero,
          memory.recompute, memory.placement,    memory.shard_ranks};
}

void apply(const Choice& choice, int64_t global_batch, EngineOptions& options) {
  options.layout = choice.layout;
  options.micro_batch = std::min(
      choice.micro_batch, divide_up(global_batch, choice.layout.data) * options.sample_sequences);
  options.set_global_batch(global_batch);
  options.memory.zero = choice.zero;
  options.memory.recompute = choice.recompute;
  options.memory.placement = choice.placement;
  options.memory.shard_ranks = choice.shard_ranks;
}

bool same_groups(const Choice& a, const Choice& b) {
  const auto sizes = [](const Choice& choice) {
    const Layout& x = choice.layout;
    return std::tie(x.pipeline, x.context, x.tensor, x.expert, x.expert_tensor, choice.shard_ranks);
  };
  return sizes(a) == sizes(b);
}

std::vector<int> micro_batch_sizes(const EngineOptions& options, const Layout& layout,
                                   int64_t global_batch) {
  const int64_t samples = divide_up(global_batch, layout.data);
  Values sizes = divisors(samples, most_micro_batch);
  for (int64_t near = 2; near <= std::min(samples, most_micro_batch); near *= 2) {
    sizes.push_back(narrow(divide_up(samples, divide_up(samples, near))));
  }
  std::ranges::sort(sizes);
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  for (int& size : sizes) size *= narrow(options.sample_sequences);
  return sizes;
}

std::vector<KeyValue> keys_of(const Choice& choice, const ModelConfig& config) {
  const Settings settings{.train = {.micro_batch = choice.micro_batch},
                          .layout = choice.layout,
                          .automatic = {.open_keys = {}},
                          .memory = {.zero = choice.zero,
                                     .shard_ranks = choice.shard_ranks,
                                     .placement = choice.placement,
                                     .recompute = choice.recompute}};
  std::vector<KeyValue> values;
  for (const std::string_view name : layout_keys) {
    if (config.moe.experts == 0 && name.starts_with("parallel.expert")) continue;
    const Key& key = find_key(name);
    for (const std::string& value : key.write(settings)) values.push_back({&key, value});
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
  return std::ranges::find(layout_keys, key) != std::end(layout_keys);
}

std::vector<Choice> list_choices(const Job& job, const SearchSpace& space) {
  const int64_t layers = std::ssize(job.options.config.layers);
  const MemoryOptions& memory = job.options.memory;
  Lister lister{space, {choice_of(job.options)}};
  vary_dense_mesh(lister, job, space);
  vary_experts(lister, job);
  const auto leaves_ranks_idle = [&](const Choice& choice) {
    return choice.layout.data > space.global_batch;
  };
  if (!std::ranges::all_of(lister.choices, leaves_ranks_idle))
    std::erase_if(lister.choices, leaves_ranks_idle);
  vary_sharding(lister, job);
  lister.vary("parallel.virtual-stages", &Layout::virtual_stages, [&](const Layout& layout) {
    Values all(layout.pipeline == 1 ? 1 : std::min(layers / layout.pipeline, most_virtual_stages));
    std::iota(all.begin(), all.end(), 1);
    return all;
  });
  lister.vary("train.micro-batch", &Choice::micro_batch, [&](const Layout& layout) {
    return micro_batch_sizes(job.options, layout, space.global_batch);
  });
  std::erase_if(lister.choices, [&](const Choice& choice) {
    return choice.layout.virtual_stages > layers / choice.layout.pipeline;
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
