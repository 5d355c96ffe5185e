// What `weft calibrate` measures, and how it reports that.
#pragma once

#include <array>
#include <filesystem>
#include <optional>

#include "parallel/nccl_log.h"
#include "parallel/world.h"
#include "plan/machine.h"

namespace weft {

/// The kinds of call that are timed, by their names in the file.
constexpr std::array link_tests = {"all_gather", "reduce_scatter", "all_reduce", "all_to_all",
                                   "send_receive"};

/// What one rank measured on one kind of link. Without peers on such links, all are 0.
struct LinkRates {
  /// The bytes that the rank sent per second. The last is with the faster of its two neighbours.
  std::array<double, link_tests.size()> bandwidths{};
  double hop_seconds = 0;  ///< The time of a tiny all-gather, for each step of its ring.
};

struct RankRates {
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
  double gemm_flops = 0;  ///< In bf16 on a GPU, and in fp32 on a CPU.
  double memory_bandwidth = 0;
  double pcie_bandwidth = 0;
  LinkRates node;
  LinkRates network;
  /// The whole job's bytes per second, on all ranks alike. They are 0 without a folder to test.
  double write_bandwidth = 0;
  double read_bandwidth = 0;
};

struct Calibration {
  std::string device;
  std::string gpu;  ///< The name of the nearest data sheet.
  int ranks_per_node = 1;
  std::vector<std::string> hosts;  ///< This and the next two are indexed by rank.
  std::vector<RankRates> ranks;
  std::vector<NcclTransport> transports;
};

/// Collective. All ranks work at once, as in training. `folder` is that of the disk test.
Calibration calibrate(World& world, const std::optional<std::filesystem::path>& folder);

/// Names the ranks that are much slower than the median, and a fall-back to sockets.
std::vector<std::string> calibration_warnings(const Calibration& calibration);
std::string calibration_text(const Calibration& calibration);
/// The file holds the medians over the ranks, and then each rank's figures for people to read.
std::string machine_file_text(const Calibration& calibration);

}  // namespace weft
