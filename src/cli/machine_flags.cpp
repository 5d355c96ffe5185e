#include "cli/machine_flags.h"

#include <algorithm>
#include <array>

namespace weft {
namespace {

constexpr int64_t most_ranks = int64_t{1} << 17;

struct Bandwidth {
  const char* flag;
  double Machine::*member;
  const char* meaning;
};

constexpr Bandwidth bandwidths[] = {
    {"memory-bandwidth", &Machine::memory_bandwidth, "Of a GPU's memory each second, as 3350GB."},
    {"node-bandwidth", &Machine::node_bandwidth, "From a rank to its node's others, each second."},
    {"network-bandwidth", &Machine::network_bandwidth,
     "From a rank to other nodes, each second; 400 Gb/s is 50GB."},
    {"pcie-bandwidth", &Machine::pcie_bandwidth, "From a GPU to its host, each second."},
    {"host-bandwidth", &Machine::host_bandwidth,
     "What a rank's AdamW on the host moves each second."}};

std::optional<int64_t> positive_size(const Arguments& arguments, const char* flag) {
  constexpr int64_t least = 1000;
  const std::optional<int64_t> bytes = arguments.bytes(flag);
  if (bytes && *bytes < least) {
    refuse("--{} is only {} bytes. Give a size with its unit, as 50GB", flag, *bytes);
  }
  return bytes;
}

}  // namespace

std::vector<Flag> machine_flags() {
  std::vector<Flag> flags{
      {"gpu", "NAME", "none plans a CPU run. (default: h100)", gpu_names()},
      {"network", "NAME", "Between nodes. (default: ib-ndr)", network_names()},
      {"ranks-per-node", "N", "(default: what is usual for the GPU)"},
      {"gpu-memory", "SIZE", "A GPU's memory, as the driver shows it."},
      {"host-memory", "SIZE", "A node's memory. (default: no limit)"},
      {"tflops", "RATE", "A GPU's dense rate in the deck's precision; bf16's for fp8."}};
  for (const Bandwidth& bandwidth : bandwidths) {
    flags.push_back({bandwidth.flag, "SIZE", bandwidth.meaning});
  }
  return flags;
}

std::optional<int> rank_count(const Arguments& arguments, const char* flag) {
  const std::optional<int64_t> count = arguments.count(flag);
  if (!count) return std::nullopt;
  if (*count > most_ranks) refuse("--{} {}: a plan takes {} at most", flag, *count, most_ranks);
  return narrow(*count);
}

std::string chosen_gpu(const Arguments& arguments) {
  return arguments.text("gpu").value_or(gpu_names()[0]);
}

Machine read_machine(const Arguments& arguments, DType precision, int ranks) {
  Machine machine =
      make_machine(chosen_gpu(arguments), arguments.text("network").value_or(network_names()[0]),
                   precision, ranks, rank_count(arguments, "ranks-per-node"));
  if (!machine.gpu && arguments.has("gpu-memory")) {
    refuse(
        "--gpu none has no --gpu-memory. Give a node's memory with --host-memory, or a rank's with "
        "--memory.limit");
  }
  if (const auto bytes = positive_size(arguments, "gpu-memory")) machine.device_bytes = bytes;
  machine.host_bytes = positive_size(arguments, "host-memory");
  if (const auto tflops = arguments.number("tflops")) {
    if (*tflops < 1e-3 || *tflops > 1e6) refuse("--tflops {}: give 0.001 to 1000000", *tflops);
    machine.flops = 1e12 * *tflops;
  }
  for (const Bandwidth& bandwidth : bandwidths) {
    if (const auto bytes = positive_size(arguments, bandwidth.flag)) {
      machine.*bandwidth.member = static_cast<double>(*bytes);
    }
  }
  if (std::ranges::any_of(std::array{"gpu-memory", "tflops", "memory-bandwidth"},
                          [&](const char* flag) { return arguments.has(flag); })) {
    machine.device += ", with figures given";
  }
  if (arguments.has("network-bandwidth")) machine.network = "a network as given";
  return machine;
}

}  // namespace weft
