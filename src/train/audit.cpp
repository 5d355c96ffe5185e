#include "train/audit.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <set>
#include <sstream>
#include <vector>

#include "engine/probe.h"
#include "io/atomic_file.h"

namespace weft {
namespace {

/// The ranks that failed each check, in ascending order.
struct Findings {
  std::set<int> damaged;
  std::set<int> inexact;
  std::set<int> outvoted;
  std::set<int> tied;  ///< Their probes differ, and no result has a majority.

  /// A wrong exact product breaks a tie.
  std::set<int> at_fault() const {
    std::set<int> ranks = inexact.empty() ? tied : inexact;
    ranks.insert(damaged.begin(), damaged.end());
    ranks.insert(outvoted.begin(), outvoted.end());
    return ranks;
  }
};

Findings gather_findings(World& world, bool is_damaged, const ProbeResult& probe,
                         const std::string& kind) {
  const std::vector<std::string> reports = world.gather(
      fmt::format("{:d} {:d} {} {}", is_damaged, probe.is_exact, probe.checksum, kind));
  Findings findings;
  std::map<std::string, std::map<uint32_t, std::vector<int>>> votes_by_kind;
  for (int rank = 0; rank < world.size(); ++rank) {
    bool has_damage = false;
    ProbeResult result;
    std::string its_kind;
    std::istringstream report(reports[rank]);
    report >> has_damage >> result.is_exact >> result.checksum >> its_kind;
    if (has_damage) findings.damaged.insert(rank);
    if (!result.is_exact) findings.inexact.insert(rank);
    votes_by_kind[its_kind][result.checksum].push_back(rank);
  }
  for (const auto& [its_kind, votes] : votes_by_kind) {
    size_t voters = 0;
    size_t most = 0;
    for (const auto& [checksum, ranks] : votes) {
      voters += ranks.size();
      most = std::max(most, ranks.size());
    }
    for (const auto& [checksum, ranks] : votes) {
      if (2 * ranks.size() > voters) continue;
      (2 * most > voters ? findings.outvoted : findings.tied).insert(ranks.begin(), ranks.end());
    }
  }
  return findings;
}

std::string describe_findings(const Findings& findings, const std::vector<std::string>& places) {
  constexpr size_t most_named = 8;
  std::string text;
  const auto add = [&](const std::set<int>& ranks, const char* finding) {
    if (ranks.empty()) return;
    std::vector<std::string> names;
    for (const int rank : ranks) {
      if (names.size() < most_named)
        names.push_back(fmt::format("rank {} ({})", rank, places[rank]));
    }
    if (ranks.size() > most_named)
      names.push_back(fmt::format("{} more", ranks.size() - most_named));
    text += fmt::format("{} {}. ", finding, fmt::join(names, " and "));
  };
  add(findings.damaged, "The master weights or moments have changed in the memory of");
  add(findings.outvoted, "The probe differs from the majority's on");
  add(findings.tied, "The probe differs, with no majority, between");
  add(findings.inexact, "An exact product came out wrong on");
  return text;
}

/// Slurm may know a node by another name than its host name.
std::string node_name(const World& world) {
  const char* name = std::getenv("SLURMD_NODENAME");
  return name != nullptr ? name : world.host();
}

/// Returns a sentence about the list, which may be that it could not be written.
std::string list_faulty_nodes(const std::set<std::string>& nodes,
                              const std::filesystem::path& path) {
  try {
    write_atomically(path, fmt::format("{}\n", fmt::join(nodes, "\n")));
    return fmt::format("The nodes are listed in {}", path.string());
  } catch (const Error& error) {
    return fmt::format("The nodes are not listed: {}", error.what());
  }
}

}  // namespace

void audit(World& world, Engine& engine, int64_t step, AuditDepth depth,
           const std::filesystem::path& run_dir) {
  Device& device = engine.device();
  engine.store().settle_checksums(depth == AuditDepth::as_they_are);
  std::array side{probe_side(device)};
  world.min(side);
  const ProbeResult probe =
      run_probe(device, engine.options().precision, side[0], static_cast<uint64_t>(step));
  const Findings findings =
      gather_findings(world, engine.store().found_damage(), probe, device_kind(device));
  const std::set<int> at_fault = findings.at_fault();
  if (at_fault.empty()) return;

  const std::string gpu = device.gpu_id();
  const std::vector<std::string> places = world.gather(
      fmt::format("host {}, {}", world.host(), gpu.empty() ? device.name() : "GPU " + gpu));
  const std::vector<std::string> node_names = world.gather(node_name(world));
  std::set<std::string> nodes;
  for (const int rank : at_fault) nodes.insert(node_names[rank]);
  const std::string listed = world.broadcast(
      world.rank() == 0 ? list_faulty_nodes(nodes, run_dir / faulty_nodes_file_name) : "");
  throw HardwareFault(fmt::format(
      "the audit after step {} found a hardware fault. {}Nothing more is saved. Run the same "
      "command without {} to go on from the last checkpoint. {}",
      step, describe_findings(findings, places), fmt::join(nodes, ", "), listed));
}

}  // namespace weft
