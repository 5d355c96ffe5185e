#include "plan/automatic.h"

#include <algorithm>
#include <cmath>

#include "plan/search.h"

namespace weft {
namespace {

/// A larger micro-batch is not worth its memory for a smaller gain than this.
constexpr double least_gain = 0.003;
/// A micro-batch that is this much slower than a smaller one ends the search.
constexpr double hopeless_loss = 0.25;

/// A shape that the precision refuses counts as one that does not fit, but larger ones may work.
Choice choose_micro_batch(Job job) {
  const int64_t global_batch = job.global_batch();
  Choice choice = choice_of(job.options);
  std::optional<Choice> best;
  double best_seconds = INFINITY;
  const std::vector<int> sizes = micro_batch_sizes(job.options, choice.layout, global_batch);
  for (const int size : sizes) {
    choice.micro_batch = size;
    if (sizes.size() == 1) return choice;
    apply(choice, global_batch, job.options);
    try {
      const auto memory = fitting_memory(job);
      if (!memory) return best.value_or(choice);
      std::vector<int64_t> device_chunks;
      for (const MemoryPlan& stage : *memory) device_chunks.push_back(stage.device_chunks);
      const double seconds = estimate_speed(job.within(*memory), device_chunks).step_seconds;
      const bool is_full = job.options.samples_per_rank() * choice.layout.data == global_batch;
      if (is_full && seconds > (1 + hopeless_loss) * best_seconds) break;
      if (seconds >= (1 - least_gain) * best_seconds) continue;
      best = choice;
      best_seconds = seconds;
    } catch (const Error& error) {
      if (error.code() != ExitCode::bad_input) throw;
    }
  }
  choice.micro_batch = sizes.front();
  return best.value_or(choice);
}

}  // namespace

std::optional<std::vector<MemoryPlan>> fitting_memory(const Job& job) {
  // Once a pipeline is full, more micro-batches need more memory only for their tokens and labels.
  // A remainder stays, because it makes the interleaved schedule's groups larger.
  constexpr int64_t id_bytes_per_token = 32;
  const EngineOptions& options = job.options;
  const int stages = options.layout.pipeline;
  const int64_t count =
      std::min(options.micro_batches, 2 * stages + options.micro_batches % stages);
  const int64_t other_ids = (options.micro_batches - count) * options.micro_batch *
                            options.sequence_length * id_bytes_per_token;
  const Job shortened = count == options.micro_batches ? job : with_micro_batches(job, count);
  const int64_t limit = job.limit().bytes - other_ids;

  std::vector<MemoryPlan> memory;
  for (int stage = 0; stage < stages; ++stage) {
    const MemoryPlan& plan = memory.emplace_back(fit_memory(
        shortened.options, job.duties, job.rank_of_stage(stage), job.dry_device(), limit));
    if (plan.device_bytes > limit || plan.routing_room().value_or(INFINITY) < least_routing_room) {
      return std::nullopt;
    }
  }
  if (job.node_bytes(memory) > job.machine.host_bytes.value_or(INT64_MAX)) return std::nullopt;
  return memory;
}

Choice choose_open_keys(const Job& job, const std::set<std::string>& open_keys) {
  if (open_keys.empty()) return choice_of(job.options);
  if (open_keys == std::set<std::string>{micro_batch_key}) return choose_micro_batch(job);
  SearchSpace space{job.options.layout.ranks(), job.global_batch()};
  space.only_best = true;
  for (const char* key : layout_keys) {
    if (!open_keys.contains(key)) space.fixed_keys.insert(key);
  }
  return search_layouts(job, space).ranking.front().choice;
}

}  // namespace weft
