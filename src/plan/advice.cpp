#include "plan/advice.h"

#include "plan/automatic.h"

namespace weft {
namespace {

/// A smaller part of a step is not worth a remark.
constexpr double notable_share = 0.1;
constexpr double notable_bubble = 0.15;

/// Whether some group of `size` neighbouring ranks lies on two nodes.
bool straddles_nodes(const Job& job, int size) {
  return job.nodes() > 1 && job.machine.ranks_per_node % size != 0;
}

std::string cure_for_waiting(const Job& job, Purpose purpose) {
  const Layout& layout = job.options.layout;
  const MemoryOptions& memory = job.options.memory;
  switch (purpose) {
    case Purpose::tensor:
      return "Lower parallel.tensor, and save memory with memory.zero or parallel.pipeline instead";
    case Purpose::context:
      return "Lower parallel.context, or try the other parallel.context-mode";
    case Purpose::experts:
      return straddles_nodes(job, layout.dispatch_ranks())
                 ? "Keep parallel.expert x parallel.expert-tensor within a node"
                 : "Lower parallel.expert-tensor or parallel.expert";
    case Purpose::state:
      if (memory.zero < 2) return "Raise train.global-batch, or set parallel.reduce-dtype=bf16";
      return job.nodes() > 1 && memory.shard_ranks == 0
                 ? "Shard within nodes with memory.shard-ranks, raise train.micro-batch, or lower "
                   "memory.zero"
                 : "Raise train.micro-batch, or lower memory.zero";
    default:
      return "Use more GPUs, or save device memory with memory.recompute";
  }
}

bool fits_without_recomputing(const JobPlan& plan) {
  Job job = plan.job;
  if (job.options.memory.recompute == Recompute::none || !job.machine.device_bytes) return false;
  job.options.memory.recompute = Recompute::none;
  job.options.memory.placement = Placement::device;
  return fitting_memory(job).has_value();
}

}  // namespace

std::vector<std::string> advice_on_mesh(const Job& job) {
  const Layout& layout = job.options.layout;
  std::vector<std::string> remarks;
  for (const auto& [key, size] :
       {std::pair{"tensor", layout.tensor}, std::pair{"expert-tensor", layout.expert_tensor}}) {
    if (!straddles_nodes(job, size)) continue;
    remarks.push_back(fmt::format(
        "With parallel.{0}={1}, a {0} group spans nodes, so every layer's traffic crosses the "
        "network. Choose a size that divides the {2} ranks of a node.",
        key, size, job.machine.ranks_per_node));
  }
  const int64_t places = job.options.samples_per_rank() * layout.data;
  const double empty = 1 - static_cast<double>(job.global_batch()) / static_cast<double>(places);
  if (empty > notable_share && !job.options.packs) {
    remarks.push_back(fmt::format(
        "The micro-batches of {} data ranks have room for {} samples, so {:.0f}% of the work is "
        "padding. Choose ranks and a train.micro-batch that divide train.global-batch={}.",
        layout.data, places, 100 * empty, job.global_batch()));
  }
  return remarks;
}

std::vector<std::string> advice_on(const JobPlan& plan) {
  const Job& job = plan.job;
  std::vector<std::string> remarks = advice_on_mesh(job);
  if (plan.speed.bubble > notable_bubble) {
    remarks.push_back(fmt::format(
        "The pipeline's stages are idle for {:.0f}% of a step, with {} micro-batches for {} "
        "stages. "
        "Raise parallel.virtual-stages, or lower parallel.pipeline or train.micro-batch.",
        100 * plan.speed.bubble, job.options.micro_batches, job.options.layout.pipeline));
  }
  for (const Purpose purpose : all_purposes) {
    const double share = plan.exposed[purpose] / plan.speed.step_seconds;
    if (share <= notable_share) continue;
    remarks.push_back(fmt::format("A rank waits for {} traffic for {:.0f}% of a step. {}.",
                                  name_of(purpose), 100 * share, cure_for_waiting(job, purpose)));
  }
  if (fits_without_recomputing(plan)) {
    remarks.emplace_back("The run also fits with memory.recompute=none, which is faster.");
  }
  return remarks;
}

}  // namespace weft
