#include "plan/machine.h"

#include <algorithm>
#include <array>

#include "kernels/gpu_sheets.h"

namespace weft {
namespace {

struct GpuSheet {
  std::string_view name;
  const char* title;  ///< The name by which peak_flops_of() looks it up.
  int capability;
  int multiprocessors;
  int on_a_node;
  double gib;  ///< As CUDA reports it, which is less than the nominal size.
  double memory_gb_s;
  double node_gb_s;
  double pcie_gb_s;
};

constexpr GpuSheet gpu_sheets[] = {{"h100", "H100 SXM 80GB", 90, 132, 8, 79.2, 3350, 450, 64},
                                   {"h100-pcie", "H100 PCIe 80GB", 90, 114, 4, 79.2, 2000, 64, 64},
                                   {"h200", "H200 SXM 141GB", 90, 132, 8, 139.7, 4800, 450, 64},
                                   {"gh200", "GH200 96GB", 90, 132, 4, 94.5, 4000, 450, 450},
                                   {"b200", "B200 180GB", 100, 148, 8, 178.3, 7700, 900, 64},
                                   {"a100", "A100 SXM 80GB", 80, 108, 8, 79.2, 2039, 300, 32},
                                   {"a100-40gb", "A100 SXM 40GB", 80, 108, 4, 39.4, 1555, 300, 32},
                                   {"l40s", "L40S 48GB", 89, 142, 4, 44.4, 864, 32, 32},
                                   // These are guesses for one core.
                                   {no_gpu, "CPU", 0, 0, 64, 0, 15, 5, 15}};

// A CPU computes in fp32 whatever the precision.
constexpr double cpu_core_flops = 1e11;

struct NetworkSheet {
  std::string_view name;
  const char* title;
  double gbit_s;
  bool is_shared;  ///< Whether a node's ranks share one port.
};

constexpr NetworkSheet network_sheets[] = {
    {"ib-ndr", "InfiniBand NDR, a port for each rank", 400, false},
    {"ib-hdr", "InfiniBand HDR, a port for each rank", 200, false},
    {"ib-xdr", "InfiniBand XDR, a port for each rank", 800, false},
    {"slingshot", "Slingshot 11, a port for each rank", 200, false},
    {"ethernet-100", "100 Gb/s Ethernet, a port for each node", 100, true},
    {"ethernet-25", "25 Gb/s Ethernet, a port for each node", 25, true}};

// The host's AdamW reaches this rate on 16 cores within a step, while new weights are uploaded. On
// one tensor alone it reaches 129 GB/s. A node's ranks share the bandwidth of two sockets.
constexpr double host_adamw_gb_s = 85;
constexpr double node_memory_gb_s = 400;

std::vector<std::string> names_of(const auto& sheets) {
  std::vector<std::string> names;
  names.reserve(std::size(sheets));
  for (const auto& sheet : sheets) names.emplace_back(sheet.name);
  return names;
}

template <class Sheet, size_t count>
const Sheet& find_sheet(const Sheet (&sheets)[count], std::string_view name) {
  const Sheet* const found = std::ranges::find(sheets, name, &Sheet::name);
  expect(found != std::end(sheets), "the name of a data sheet");
  return *found;
}

}  // namespace

std::vector<std::string> gpu_names() { return names_of(gpu_sheets); }
std::vector<std::string> network_names() { return names_of(network_sheets); }

std::string gpu_name_of(const Device& device) {
  if (!device.options().gpu) return no_gpu;
  // The first entry whose words all occur in the driver's name applies.
  constexpr std::array<const char*, 3> signs[] = {
      {"H100", "PCIe", "h100-pcie"}, {"H100", "NVL", "h100-pcie"}, {"GH200", "", "gh200"},
      {"H200", "", "h200"},          {"B200", "", "b200"},         {"A100", "40GB", "a100-40gb"},
      {"A100", "", "a100"},          {"L40", "", "l40s"}};
  const std::string name = device.name();
  for (const auto& [model, variant, sheet] : signs) {
    if (name.find(model) != std::string::npos && name.find(variant) != std::string::npos) {
      return sheet;
    }
  }
  return gpu_names()[0];
}

Machine make_machine(const std::string& gpu, const std::string& network, DType precision, int ranks,
                     std::optional<int> ranks_per_node) {
  const auto& device = find_sheet(gpu_sheets, gpu);
  const auto& port = find_sheet(network_sheets, network);
  const bool is_gpu = gpu != no_gpu;
  if (precision == DType::fp8 && is_gpu && !has_fp8(device.capability)) {
    refuse_fp8_on(device.title, "Use bf16, or another --gpu");
  }
  const int on_a_node = std::min(ranks, ranks_per_node.value_or(device.on_a_node));
  Machine machine{.device = device.title,
                  .network = port.title,
                  .gpu = is_gpu,
                  .capability = device.capability,
                  .multiprocessors = device.multiprocessors,
                  .ranks_per_node = on_a_node,
                  .flops = is_gpu ? peak_flops_of(device.title, precision) : cpu_core_flops,
                  .fp32_flops = is_gpu ? peak_flops_of(device.title, DType::fp32) : cpu_core_flops,
                  .fp8_speedup = has_fp8(device.capability) ? 2.0 : 1.0,
                  .memory_bandwidth = 1e9 * device.memory_gb_s,
                  .node_bandwidth = 1e9 * device.node_gb_s,
                  .network_bandwidth = 1e9 * port.gbit_s / 8 / (port.is_shared ? on_a_node : 1),
                  .pcie_bandwidth = 1e9 * device.pcie_gb_s,
                  .host_bandwidth = 1e9 * std::min({host_adamw_gb_s, node_memory_gb_s / on_a_node,
                                                    device.memory_gb_s})};
  if (machine.gpu) machine.device_bytes = static_cast<int64_t>(device.gib * 1024) << 20;
  return machine;
}

}  // namespace weft
