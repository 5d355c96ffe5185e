// The hardware that a plan is for: data sheets of GPUs and networks.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/tensor.h"

namespace weft {

/// Rates are a data sheet's, for one rank, each second and each way. rates.cpp says what share of
/// them a run reaches.
struct Machine {
  std::string device;  ///< For people.
  std::string network;
  bool gpu = true;
  int capability = 0;  ///< CUDA's, as 89 for 8.9.
  int ranks_per_node = 1;
  std::optional<int64_t> device_bytes;  ///< Of one rank, as the driver shows it. None is no limit.
  std::optional<int64_t> host_bytes;    ///< Of one node.

  double flops = 0;  ///< Dense, in the run's precision, or in 16 bits for fp8.
  double fp8_speedup = 1;
  double memory_bandwidth = 0;
  double node_bandwidth = 0;
  double network_bandwidth = 0;
  double pcie_bandwidth = 0;
  /// What the host's AdamW reaches, for which there is no data sheet.
  double host_bandwidth = 0;

  int node_of(int rank) const { return rank / ranks_per_node; }
};

/// The GPU of a CPU run.
constexpr const char* no_gpu = "none";

/// The first of each is the default.
std::vector<std::string> gpu_names();
std::vector<std::string> network_names();

/// Without `ranks_per_node`, as many as such a node usually has. Refuses a precision that the GPU
/// lacks.
Machine make_machine(const std::string& gpu, const std::string& network, DType precision, int ranks,
                     std::optional<int> ranks_per_node = {});

}  // namespace weft
