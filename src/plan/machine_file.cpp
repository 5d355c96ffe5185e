#include "plan/machine_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/json_file.h"
#include "io/output_path.h"
#include "plan/rates.h"

namespace weft {
namespace {

struct Bounds {
  const char* key;
  double least;
  double most;
};

/// The figures that a plan uses. The file's others are for people to read.
constexpr Bounds used_figures[] = {
    {"ranks_per_node", 1, 1 << 17},    {"gpu_memory", 1e3, 1e17},
    {"host_memory", 1e3, 1e17},        {"gemm_flops", 1e3, 1e20},
    {"memory_bandwidth", 1e3, 1e17},   {"pcie_bandwidth", 1e3, 1e17},
    {"node/all_gather", 1e3, 1e17},    {"node/reduce_scatter", 1e3, 1e17},
    {"node/all_to_all", 1e3, 1e17},    {"node/hop_s", 0, 100},
    {"network/all_gather", 1e3, 1e17}, {"network/reduce_scatter", 1e3, 1e17},
    {"network/all_to_all", 1e3, 1e17}, {"network/hop_s", 0, 100},
    {"disk/write", 1e3, 1e17}};

}  // namespace

bool is_machine_file(const std::filesystem::path& file) {
  return has_mark(file, "\"weft_machine\"", 4096);
}

MachineFile::MachineFile(const std::filesystem::path& file) : name_(file.filename()) {
  const nlohmann::json json = read_json_file(file);
  if (!json.is_object() || json.value("weft_machine", nlohmann::json()) != 1) {
    refuse("{} is not a machine file of this weft. Make one with weft calibrate", file.string());
  }
  const std::vector<std::string> sheets = gpu_names();
  const nlohmann::json sheet = json.value("gpu", nlohmann::json());
  if (sheet.is_string()) gpu_ = sheet.get<std::string>();
  if (std::ranges::count(sheets, gpu_) == 0) {
    refuse("{}: gpu must be one of {}", file.string(), fmt::join(sheets, ", "));
  }
  for (const auto& [key, least, most] : used_figures) {
    const nlohmann::json::json_pointer pointer(std::string("/") + key);
    if (!json.contains(pointer)) continue;
    const double value = json.at(pointer).is_number() ? json.at(pointer).get<double>() : -1;
    if (!(value >= least && value <= most)) {
      refuse("{}: {} must be a number from {:g} to {:g}, in bytes, FLOPs and seconds",
             file.string(), key, least, most);
    }
    figures_[key] = value;
  }
}

std::optional<double> MachineFile::figure(const std::string& key) const {
  const auto found = figures_.find(key);
  return found != figures_.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<int> MachineFile::ranks_per_node() const {
  const std::optional<double> count = figure("ranks_per_node");
  return count ? std::optional(static_cast<int>(*count)) : std::nullopt;
}

// A Machine has data-sheet rates, so each measured rate is divided by the fraction that a plan
// takes of it.
void MachineFile::apply_to(Machine& machine) const {
  machine.device += ", as measured in " + name_;
  if (const auto bytes = figure("gpu_memory"); bytes && machine.gpu) {
    machine.device_bytes = static_cast<int64_t>(*bytes);
  }
  if (const auto bytes = figure("host_memory")) machine.host_bytes = static_cast<int64_t>(*bytes);
  if (const auto flops = figure("gemm_flops")) {
    const Machine sheet = make_machine(gpu_, network_names()[0], DType::bf16, 1);
    machine.compute_share = *flops / (gemm_efficiency * sheet.flops);
  }
  if (const auto rate = figure("memory_bandwidth")) {
    machine.memory_bandwidth = *rate / memory_efficiency;
  }
  if (const auto rate = figure("pcie_bandwidth")) machine.pcie_bandwidth = *rate / pcie_efficiency;
  machine.disk_bandwidth = figure("disk/write");

  const auto set_link = [&](const std::string& link, double efficiency, double& bandwidth,
                            LinkTraits& traits) {
    if (const auto seconds = figure(link + "/hop_s")) traits.hop_seconds = *seconds;
    const std::optional<double> gather = figure(link + "/all_gather");
    if (!gather) return false;
    const double rate = std::min(*gather, figure(link + "/reduce_scatter").value_or(*gather));
    bandwidth = rate / efficiency;
    traits.exchange_share = figure(link + "/all_to_all").value_or(rate) / rate;
    return true;
  };
  set_link("node", node_link_efficiency, machine.node_bandwidth, machine.node_link);
  if (set_link("network", network_efficiency, machine.network_bandwidth, machine.network_link)) {
    machine.network = "the network as measured";
  }
}

}  // namespace weft
