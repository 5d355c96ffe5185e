#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/units.h"
#include "parallel/roster.h"
#include "plan/calibration.h"

namespace weft {
namespace {

/// One measured figure: its place in the file, its words, and how far below the median is slow.
struct Figure {
  std::string key;
  std::string title;
  std::function<double(const RankRates&)> of;
  double slow_below = 0;
};

const std::vector<Figure>& figures() {
  static const std::vector<Figure> all = [] {
    std::vector<Figure> list{
        {"gemm_flops", "GEMM", &RankRates::gemm_flops, 0.88},
        {"memory_bandwidth", "memory", &RankRates::memory_bandwidth, 0.85},
        {"pcie_bandwidth", "link to the host", &RankRates::pcie_bandwidth, 0.6}};
    for (const auto links : {&RankRates::node, &RankRates::network}) {
      const std::string key = links == &RankRates::node ? "node/" : "network/";
      const std::string where = links == &RankRates::node ? " within a node" : " between nodes";
      for (size_t test = 0; test < link_tests.size(); ++test) {
        std::string title = link_tests[test];
        std::ranges::replace(title, '_', '-');
        // A collective runs at its slowest member's rate, so only the pairs can tell which that is.
        list.push_back({key + link_tests[test], title + where,
                        [=](const RankRates& rank) { return (rank.*links).bandwidths[test]; },
                        test + 1 == link_tests.size() ? 0.75 : 0});
      }
      list.push_back({key + "hop_s", "a hop" + where,
                      [=](const RankRates& rank) { return (rank.*links).hop_seconds; }});
    }
    list.push_back({"disk/write", "all ranks' writing", &RankRates::write_bandwidth});
    list.push_back({"disk/read", "all ranks' reading", &RankRates::read_bandwidth});
    return list;
  }();
  return all;
}

/// Returns the ranks' values in ascending order, without those that were not measured.
std::vector<double> measured(const Calibration& calibration, const Figure& figure) {
  std::vector<double> values;
  for (const RankRates& rank : calibration.ranks) {
    if (figure.of(rank) > 0) values.push_back(figure.of(rank));
  }
  std::ranges::sort(values);
  return values;
}

double median_of(const std::vector<double>& sorted) { return sorted[sorted.size() / 2]; }

std::string spell(const Figure& figure, double value) {
  if (figure.key.ends_with("_s")) return format_three_digits(1e6 * value) + " us";
  if (figure.key.ends_with("flops")) return fmt::format("{:.3g} TFLOP/s", value / 1e12);
  return format_three_digits(value / 1e9) + " GB/s";
}

std::optional<std::string> socket_warning(const Calibration& calibration) {
  std::set<std::string> hosts;
  for (size_t rank = 0; rank < calibration.transports.size(); ++rank) {
    const NcclTransport& transport = calibration.transports[rank];
    const bool has_far_peers = calibration.ranks[rank].network.hop_seconds > 0;
    if (transport.used_sockets || (has_far_peers && transport.network == "Socket")) {
      hosts.insert(calibration.hosts[rank]);
    }
  }
  if (hosts.empty()) return std::nullopt;
  return fmt::format(
      "NCCL has fallen back to TCP sockets on host {}{}. On Slingshot and EFA it needs the "
      "aws-ofi-nccl plugin, and on InfiniBand libibverbs and /dev/infiniband. Check "
      "NCCL_IB_DISABLE "
      "and NCCL_NET too.",
      *hosts.begin(), hosts.size() > 1 ? fmt::format(" and {} more", hosts.size() - 1) : "");
}

}  // namespace

std::vector<std::string> calibration_warnings(const Calibration& calibration) {
  std::vector<std::string> warnings;
  for (const Figure& figure : figures()) {
    const std::vector<double> values = measured(calibration, figure);
    for (int rank = 0; rank < std::ssize(calibration.ranks); ++rank) {
      const double value = figure.of(calibration.ranks[rank]);
      if (value == 0 || value >= figure.slow_below * median_of(values)) continue;
      warnings.push_back(fmt::format("{} is slow: its {} reaches {}, and the median rank's {}.",
                                     name_rank(rank, calibration.hosts), figure.title,
                                     spell(figure, value), spell(figure, median_of(values))));
    }
  }
  if (const auto warning = socket_warning(calibration)) warnings.push_back(*warning);
  return warnings;
}

std::string calibration_text(const Calibration& calibration) {
  constexpr const char* row = "  {:<30}{:>15}{:>15}{:>15}\n";
  std::string text = fmt::format("MEASURED on {} ({}), {} on a node\n",
                                 format_count(std::ssize(calibration.ranks), "rank"),
                                 calibration.device, calibration.ranks_per_node);
  text += fmt::format(row, "", "lowest", "median", "highest");
  for (const Figure& figure : figures()) {
    const std::vector<double> values = measured(calibration, figure);
    if (values.empty()) continue;
    text += fmt::format(row, figure.title, spell(figure, values.front()),
                        spell(figure, median_of(values)), spell(figure, values.back()));
  }
  if (const std::string& network = calibration.transports[0].network; !network.empty()) {
    text += fmt::format("  NCCL's network is {}.\n", network);
  }
  for (const std::string& warning : calibration_warnings(calibration)) {
    text += fmt::format("warning: {}\n", warning);
  }
  return text;
}

std::string machine_file_text(const Calibration& calibration) {
  using Pointer = nlohmann::ordered_json::json_pointer;
  const auto least = [&](int64_t RankRates::*member) {
    return std::ranges::min(calibration.ranks, {}, member).*member;
  };
  nlohmann::ordered_json file{{"weft_machine", 1},
                              {"device", calibration.device},
                              {"gpu", calibration.gpu},
                              {"ranks_per_node", calibration.ranks_per_node},
                              {"host_memory", least(&RankRates::host_bytes)}};
  if (calibration.gpu != no_gpu) file["gpu_memory"] = least(&RankRates::device_bytes);
  for (const Figure& figure : figures()) {
    const std::vector<double> values = measured(calibration, figure);
    if (!values.empty()) file[Pointer("/" + figure.key)] = median_of(values);
  }
  file["warnings"] = calibration_warnings(calibration);
  for (size_t rank = 0; rank < calibration.ranks.size(); ++rank) {
    nlohmann::ordered_json entry{{"host", calibration.hosts[rank]}};
    for (const Figure& figure : figures()) {
      const double value = figure.of(calibration.ranks[rank]);
      if (figure.slow_below > 0 && value > 0) entry[Pointer("/" + figure.key)] = value;
    }
    file["ranks"].push_back(entry);
  }
  return file.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace weft
