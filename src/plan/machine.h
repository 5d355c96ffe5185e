// The hardware that a plan is for: data sheets of GPUs and networks.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/device.h"

namespace weft {

struct LinkTraits {
  double hop_seconds = 0;
  double exchange_share = 1;  ///< An all-to-all's rate, as a fraction of an all-gather's.
};

/// Rates are data-sheet figures for one rank, per second and per direction. rates.cpp has the
/// fractions of them that a run reaches.
struct Machine {
  std::string device;  ///< The name to print.
  std::string network;
  bool gpu = true;
  int capability = 0;  ///< The CUDA compute capability, as 89 for 8.9.
  int multiprocessors = 0;
  int ranks_per_node = 1;
  std::optional<int64_t> device_bytes;  ///< One rank's memory as the driver reports it, if limited.
  std::optional<int64_t> host_bytes;    ///< One node's memory.

  double flops = 0;  ///< Dense FLOP/s in the run's precision, or in 16 bits for an fp8 run.
  double fp32_flops = 0;
  double fp8_speedup = 1;
  double memory_bandwidth = 0;
  double node_bandwidth = 0;
  double network_bandwidth = 0;
  double pcie_bandwidth = 0;
  /// The bandwidth of the host's AdamW, which is measured since no data sheet gives it.
  double host_bandwidth = 0;

  /// These are assumed, unless `weft calibrate` has measured them.
  double compute_share = 1;  ///< The rate of GEMMs and attention, as a fraction of the usual one.
  LinkTraits node_link{1e-6};
  LinkTraits network_link{4e-6};
  std::optional<double> disk_bandwidth;  ///< What a whole job writes per second.

  bool has_nvlink() const { return node_bandwidth >= 100e9; }
  int node_of(int rank) const { return rank / ranks_per_node; }
};

/// The value of --gpu for a CPU run.
constexpr const char* no_gpu = "none";

/// The first name in each list is the default.
std::vector<std::string> gpu_names();
std::vector<std::string> network_names();
/// Returns the name of the data sheet that suits a real device best.
std::string gpu_name_of(const Device& device);

/// `ranks_per_node` defaults to the usual number for that GPU. Refuses a precision that the GPU
/// lacks.
Machine make_machine(const std::string& gpu, const std::string& network, DType precision, int ranks,
                     std::optional<int> ranks_per_node = {});

}  // namespace weft
