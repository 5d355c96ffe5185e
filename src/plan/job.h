#pragma once

#include "engine/memory_limits.h"
#include "kernels/gpu_sheets.h"
#include "plan/machine.h"

namespace weft {

/// What the driver shows above `device_bytes` on one H100: the CUDA context and the libraries.
constexpr int64_t gpu_context_bytes = int64_t{600} << 20;

/// A training run that has yet to start, and where it would run.
struct Job {
  EngineOptions options;
  Duties duties;
  bool deterministic = false;
  std::optional<int64_t> steps;
  Machine machine;

  DeviceOptions dry_device() const {
    return {.deterministic = deterministic, .dry = true, .gpu = machine.gpu};
  }
  /// The ranks of a stage pad their slices to one size, so the first stands for all, except in
  /// how its groups lie on the nodes.
  int rank_of_stage(int stage) const { return stage * options.layout.stage_ranks(); }
  int64_t global_batch() const { return options.samples_per_rank() * options.layout.data; }
  int nodes() const { return machine.node_of(options.layout.ranks() - 1) + 1; }
  /// Whether the experts go without the grouped GEMM, which also needs 16 bits.
  bool loops_over_experts() const {
    return machine.gpu && options.config.moe.experts > 0 &&
           (!is_hopper(machine.capability) || options.precision == DType::fp32);
  }

  /// The connections of the first rank, which has as many as any other.
  std::vector<Network::Connection> connections() const;
  /// An estimate of the device memory that NCCL allocates for them.
  int64_t nccl_bytes() const;
  /// What the run would find when it has connected its groups on an empty device.
  DeviceLimit limit() const;
  MemoryPlan memory_of_rank(int rank) const;
  /// What the heaviest node's ranks need of its memory.
  int64_t node_bytes(std::span<const MemoryPlan> stages) const;
};

}  // namespace weft
