#include "plan/rates.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/sharing.h"
#include "plan/occupancy.h"

namespace weft {
namespace {

// The fractions of the data sheet's rates that large kernels reach, measured on an H100.
constexpr double fp8_gemm_efficiency = 0.645;
constexpr double grouped_gemm_efficiency = 0.62;
constexpr double hopper_grouped_efficiency = 0.68;
constexpr double fused_activation_rate = 0.92;  // This is a fraction of the GEMM's own rate.
constexpr double grouped_fp8_efficiency = 0.5;
constexpr double gpu_launch_seconds = 5e-6;
// A GEMM that leaves SMs to a call does so until it ends itself, which is this many times as long.
constexpr double room_overrun = 1.5;

struct AttentionRate {
  double efficiency;     ///< The fraction of peak with heads of 128 and long sequences.
  double head_power;     ///< For smaller heads, the rate scales with this power of their size.
  double overhead_keys;  ///< The fixed cost of a query, as a number of extra keys.
};
constexpr AttentionRate cudnn_forward{0.59, 0.2, 512};
constexpr AttentionRate cudnn_backward{0.375, 0.25, 512};
constexpr AttentionRate hopper_forward{0.70, 0.53, 256};
constexpr AttentionRate hopper_backward{0.5, 0.08, 620};
constexpr double deterministic_backward_efficiency = 0.8;

// The following figures are assumptions, not measurements.
constexpr double blackwell_grouped_efficiency = 0.2;  // mma.sync has a quarter of the full rate.
constexpr double blocked_attention_efficiency = 0.5;  // This is a fraction of the fp32 rate.
constexpr double cpu_attention_efficiency = 0.3;
constexpr double cpu_drag = 0.1;
constexpr double persistent_gemm_drag = 0.5;  // Such a GEMM takes twice as long beside a call.
constexpr double call_seconds = 10e-6;

double attention_seconds(const Job& job, bool backward, Cost cost, const AttentionShape& shape) {
  const Machine& machine = job.machine;
  auto flops = static_cast<double>(cost.flops);
  if (!machine.gpu) return flops / (cpu_attention_efficiency * machine.flops);
  const bool on_hopper = shape.suits_hopper && is_hopper(machine.capability);
  if (!on_hopper && !shape.suits_cudnn) {
    // The backward pass makes the scores again, which adds a fifth product to its four.
    return (backward ? 1.25 : 1) * flops / (blocked_attention_efficiency * machine.fp32_flops);
  }
  const AttentionRate rate = on_hopper ? (backward ? hopper_backward : hopper_forward)
                                       : (backward ? cudnn_backward : cudnn_forward);
  // A query element and a key take four FLOPs, and twice as many in backward.
  const auto flops_per_key = static_cast<double>((backward ? 8 : 4) * shape.samples * shape.length *
                                                 shape.heads * shape.head_size);
  const double visible = flops / flops_per_key / static_cast<double>(shape.length);
  flops += flops_per_key * rate.overhead_keys;

  const auto head_size = static_cast<double>(shape.head_size);
  double efficiency =
      rate.efficiency * std::pow(std::clamp(head_size / 128, 0.5, 1.0), rate.head_power);
  efficiency *= std::min(head_size / 64, 1.0);  // Smaller heads still take a tile of 64.
  efficiency *= attention_occupancy(shape, backward, on_hopper, visible, machine.multiprocessors);
  if (backward && job.deterministic) efficiency *= deterministic_backward_efficiency;
  return flops / (efficiency * machine.flops);
}

double matrix_efficiency(const Machine& machine, std::string_view kernel) {
  if (kernel.starts_with("gemm_fp8")) return fp8_gemm_efficiency * machine.fp8_speedup;
  const bool hopper = is_hopper(machine.capability);
  const bool is_fused = kernel.ends_with("activation") || kernel.ends_with("exponentials");
  const double share = hopper && is_fused ? fused_activation_rate : 1;
  if (!kernel.starts_with("grouped")) return share * gemm_efficiency;
  if (machine.capability >= 100) return blackwell_grouped_efficiency;
  if (kernel.ends_with("fp8")) return grouped_fp8_efficiency * machine.fp8_speedup;
  return share * (hopper ? hopper_grouped_efficiency : grouped_gemm_efficiency);
}

double link_seconds(const Machine& machine, const LinkBytes& bytes) {
  return std::max(bytes.node / (node_link_efficiency * machine.node_bandwidth),
                  bytes.network / (network_efficiency * machine.network_bandwidth));
}

LinkBytes split_by_link(const Machine& machine, int rank, const std::vector<Transfer>& transfers) {
  LinkBytes bytes;
  for (const Transfer& transfer : transfers) {
    const bool is_near = machine.node_of(transfer.peer) == machine.node_of(rank);
    (is_near ? bytes.node : bytes.network) += static_cast<double>(transfer.bytes);
  }
  return bytes;
}

/// The groups of one kind are shifted copies of the first, and tile the stage. Returns one shift
/// for each distinct position relative to the node boundaries.
std::vector<int> distinct_shifts(const Job& job, int first, const Group& group) {
  const int ranks = job.options.layout.stage_ranks();
  std::vector<bool> is_taken(ranks);
  std::vector<bool> is_seen(job.machine.ranks_per_node);
  std::vector<int> shifts;
  for (int shift = 0; shift < ranks; ++shift) {
    if (is_taken[shift]) continue;
    for (const int member : group) {
      if (member >= first && member - first + shift < ranks)
        is_taken[member - first + shift] = true;
    }
    const int phase = shift % job.machine.ranks_per_node;
    if (!is_seen[phase]) shifts.push_back(shift);
    is_seen[phase] = true;
  }
  return shifts;
}

/// Stops counting at `most`.
int count_peers(const Call& call, int most) {
  std::vector<int> peers;
  for (const std::vector<Transfer>* transfers : {&call.sends, &call.receives}) {
    for (const Transfer& transfer : *transfers) {
      if (std::ranges::find(peers, transfer.peer) == peers.end()) peers.push_back(transfer.peer);
      if (std::ssize(peers) == most) return most;
    }
  }
  return narrow(std::ssize(peers));
}

int64_t members_on_node(const Machine& machine, const Group& group, int node) {
  const auto start_of = [&](int index) {
    return std::ranges::lower_bound(group, index * machine.ranks_per_node);
  };
  return start_of(node + 1) - start_of(node);
}

}  // namespace

KernelKind kind_of(std::string_view kernel) {
  if (kernel.starts_with("gemm") || kernel.starts_with("grouped")) return KernelKind::matrices;
  return kernel.starts_with("attention") ? KernelKind::attention : KernelKind::other;
}

double kernel_seconds(const Job& job, std::string_view kernel, Cost cost,
                      const KernelShape& shape) {
  const Machine& machine = job.machine;
  const double moving =
      static_cast<double>(cost.bytes) / (memory_efficiency * machine.memory_bandwidth);
  double computing = 0;
  if (const KernelKind kind = kind_of(kernel); kind == KernelKind::matrices) {
    computing =
        static_cast<double>(cost.flops) / (matrix_efficiency(machine, kernel) * machine.flops);
    if (const auto* gemm = std::get_if<GemmShape>(&shape);
        gemm != nullptr && machine.gpu && cost.flops > 0) {
      computing /= gemm_occupancy(*gemm, machine.multiprocessors);
    }
  } else if (const auto* attention = std::get_if<AttentionShape>(&shape)) {
    computing = attention_seconds(job, kernel.ends_with("backward"), cost, *attention);
  }
  computing /= machine.compute_share;
  // This is a roofline with a rounded corner, since compute and memory traffic never overlap fully.
  return launch_seconds(machine) + std::sqrt(computing * computing + moving * moving);
}

double launch_seconds(const Machine& machine) { return machine.gpu ? gpu_launch_seconds : 0; }

double offload_seconds(const Machine& machine, int64_t bytes) {
  return launch_seconds(machine) +
         static_cast<double>(bytes) / (pcie_efficiency * machine.pcie_bandwidth);
}

Ring::Ring(const Machine& machine, const Group& group)
    : members(static_cast<double>(group.size())) {
  int nodes = 1;
  for (size_t index = 1; index < group.size(); ++index) {
    if (machine.node_of(group[index]) != machine.node_of(group[index - 1])) ++nodes;
  }
  crossing = nodes == 1 ? 0 : nodes / members;
}

CallCost cost_of_collective(const Machine& machine, const Ring& ring, const Call& call) {
  const auto [members, crossing] = ring;
  const double hops = (call.operation == Operation::all_reduce ? 2 : 1) * (members - 1);
  const double bytes = static_cast<double>(call.bytes) / members * hops;
  const LinkBytes sent{bytes * (1 - crossing), bytes * crossing};
  const double hop =
      (1 - crossing) * machine.node_link.hop_seconds + crossing * machine.network_link.hop_seconds;
  return {sent, call_seconds + hops * hop + link_seconds(machine, sent)};
}

CallCost cost_of_exchange(const Machine& machine, int rank, const Call& call) {
  const LinkBytes sent = split_by_link(machine, rank, call.sends);
  const LinkBytes received = split_by_link(machine, rank, call.receives);
  const double hop = sent.network + received.network > 0 ? machine.network_link.hop_seconds
                                                         : machine.node_link.hop_seconds;
  const LinkBytes most{
      std::max(sent.node, received.node) / machine.node_link.exchange_share,
      std::max(sent.network, received.network) / machine.network_link.exchange_share};
  return {sent, call_seconds + hop + link_seconds(machine, most)};
}

CallCost cost_of_call(const Machine& machine, int rank, const Ring& ring, const Call& call) {
  return call.operation == Operation::exchange ? cost_of_exchange(machine, rank, call)
                                               : cost_of_collective(machine, ring, call);
}

double drag_of(const Job& job, int channels) {
  const Machine& machine = job.machine;
  if (!machine.gpu) return cpu_drag;
  const bool has_persistent_gemms = is_hopper(machine.capability);
  if (has_persistent_gemms && job.deterministic) return persistent_gemm_drag;
  const double lost =
      has_persistent_gemms ? room_overrun * kernels::Sharing::room_for(channels) : channels;
  return std::min(lost / machine.multiprocessors, 1.0);
}

int channels_of(const Machine& machine, int rank, const Group& group, const Call& call) {
  constexpr int64_t least_channel_bytes = 32 << 10;
  const int64_t local = members_on_node(machine, group, machine.node_of(rank));
  const bool nvlink = local > 1 && machine.has_nvlink();
  int64_t channels = nvlink ? 24 : 4;
  int64_t bytes = call.bytes;
  if (call.operation == Operation::exchange) {
    int64_t received = 0;
    for (const Transfer& receive : call.receives) received += receive.bytes;
    bytes = std::max(bytes, received);
    // Every peer gets as few channels as the slowest link of the group.
    channels = nvlink && local == std::ssize(group) ? 32 : std::max(2 * count_peers(call, 16), 4);
  }
  channels = std::min<int64_t>(channels, most_channels(call.role));
  return narrow(std::clamp<int64_t>(bytes / least_channel_bytes, 1, channels));
}

WorstGroup::WorstGroup(const Job& job, int stage, const Group& group)
    : machine_(job.machine),
      ring_(job.machine, group),
      first_(job.rank_of_stage(stage)),
      loneliest_(first_) {
  int64_t fewest = std::numeric_limits<int64_t>::max();
  for (const int shift : distinct_shifts(job, first_, group)) {
    Group shifted = group;
    for (int& member : shifted) member += shift;
    ring_.crossing = std::max(ring_.crossing, Ring(machine_, shifted).crossing);
    for (const int member : shifted) {
      if (member < first_ || member >= job.rank_of_stage(stage + 1)) continue;
      const int64_t count = members_on_node(machine_, shifted, machine_.node_of(member));
      if (count >= fewest) continue;
      fewest = count;
      loneliest_ = member;
      shift_ = shift;
    }
  }
}

CallCost WorstGroup::cost_of(const Call& call) const {
  if (call.operation != Operation::exchange) return cost_of_collective(machine_, ring_, call);
  if (loneliest_ == first_) return cost_of_exchange(machine_, first_, call);
  // Rewrites the first rank's exchange as the loneliest rank's, by shifting the group and swapping
  // the two.
  Call moved = call;
  for (std::vector<Transfer>* transfers : {&moved.sends, &moved.receives}) {
    for (Transfer& transfer : *transfers) {
      transfer.peer = (transfer.peer + shift_ == loneliest_ ? first_ : transfer.peer) + shift_;
    }
  }
  return cost_of_exchange(machine_, loneliest_, moved);
}

}  // namespace weft
