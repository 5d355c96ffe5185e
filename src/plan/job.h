#pragma once

#include "engine/memory_limits.h"
#include "kernels/gpu_sheets.h"
#include "plan/machine.h"

namespace weft {

/// What the CUDA context and the libraries take beyond `device_bytes`, as measured on an H100.
constexpr int64_t gpu_context_bytes = int64_t{600} << 20;

/// A training run to be planned, and the machine that it would run on.
struct Job {
  EngineOptions options;
  Duties duties;
  bool deterministic = false;
  std::optional<int64_t> steps;
  bool has_rows = false;              ///< Whether samples may be shorter than the full length.
  std::optional<double> mean_length;  ///< Their mean tokens, if they have been tokenised.
  Machine machine;
  /// The limit that a starting run has found, which replaces the machine's memory.
  std::optional<DeviceLimit> free_limit;
  bool nccl_is_to_come = false;  ///< Whether that was before the groups were connected.

  DeviceOptions dry_device() const {
    return {.deterministic = deterministic, .dry = true, .gpu = machine.gpu};
  }
  /// A stage's ranks pad their shards to one size, so the first represents them all, except in how
  /// its groups are placed on the nodes.
  int rank_of_stage(int stage) const { return stage * options.layout.stage_ranks(); }
  int64_t global_batch() const { return options.samples_per_step(); }
  int nodes() const { return machine.node_of(options.layout.ranks() - 1) + 1; }
  /// Whether the experts run in a loop, because the grouped GEMM needs aligned rows of at most 16
  /// bits.
  bool loops_over_experts() const {
    return machine.gpu && options.config.moe.experts > 0 &&
           (options.precision == DType::fp32 || options.config.hidden % 8 != 0);
  }

  /// The connections of the first rank, which has as many as any other.
  std::vector<Network::Connection> connections() const;
  /// An estimate of the device memory that NCCL allocates for them.
  int64_t nccl_bytes() const;
  /// The limit that the run would find on an empty device, after connecting its groups.
  DeviceLimit limit() const;
  MemoryPlan memory_of_rank(int rank) const;
  /// Returns the job without its cache of fp8 weights, if one of these stages has no room for it.
  Job within(std::span<const MemoryPlan> stages) const;
  /// The host memory needed on the node that needs most.
  int64_t node_bytes(std::span<const MemoryPlan> stages) const;
};

}  // namespace weft
