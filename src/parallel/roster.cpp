#include "parallel/roster.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/units.h"

namespace weft {
namespace {

std::string join_first_few(std::vector<std::string> items, std::string_view separator) {
  constexpr size_t most = 4;
  if (const size_t count = items.size(); count > most) {
    items.resize(most);
    items.push_back(fmt::format("and {} more", count - most));
  }
  return fmt::to_string(fmt::join(items, separator));
}

}  // namespace

std::string name_rank(int rank, const std::vector<std::string>& hosts) {
  return fmt::format("rank {} on host {}", rank, hosts[rank]);
}

void Roster::hear(int rank, const Pulse& pulse, double now) {
  if (pulse.progress != ranks_[rank].pulse.progress) last_progress_ = now;
  ranks_[rank] = {pulse, now};
}

std::optional<std::string> Roster::silence(double now, double patience) const {
  std::vector<int> silent;
  std::vector<int> waiting;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (now - ranks_[rank].heard > patience) {
      silent.push_back(rank);
    } else if (!ranks_[rank].pulse.waiting_in.empty()) {
      waiting.push_back(rank);
    }
  }
  if (silent.empty()) return std::nullopt;
  return fmt::format("no sign of life from {} for {}: dead, frozen or cut off.{}",
                     name_ranks(silent), format_duration(patience), describe_waits(waiting));
}

std::optional<std::string> Roster::standstill(double now, double patience) const {
  if (now - last_progress_ <= patience) return std::nullopt;
  std::vector<int> waiting;
  std::vector<int> elsewhere;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    (ranks_[rank].pulse.waiting_in.empty() ? elsewhere : waiting).push_back(rank);
  }
  if (waiting.empty()) return std::nullopt;
  if (elsewhere.empty()) {
    return fmt::format("all ranks have been waiting for {}: a link or a device may have failed.{}",
                       format_duration(patience), describe_waits(waiting));
  }
  return fmt::format("{} did not arrive within {}.{}", name_ranks(elsewhere),
                     format_duration(patience), describe_waits(waiting));
}

std::string Roster::name_ranks(const std::vector<int>& ranks) const {
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const int rank : ranks) names.push_back(name_rank(rank, hosts_));
  return join_first_few(std::move(names), ", ");
}

/// The rarest operation comes first: a rank that waits apart from the rest is the likely cause.
std::string Roster::describe_waits(const std::vector<int>& ranks) const {
  if (ranks.empty()) return {};
  std::map<std::string, std::vector<int>> by_operation;
  for (const int rank : ranks) by_operation[ranks_[rank].pulse.waiting_in].push_back(rank);
  std::multimap<size_t, std::string> by_rarity;
  for (const auto& [operation, waiters] : by_operation) {
    const auto others = std::ssize(waiters) - 1;
    const std::string company = others > 0 ? fmt::format(" and {} more", others) : "";
    by_rarity.emplace(waiters.size(),
                      fmt::format("{}{} in {}", name_rank(waiters[0], hosts_), company, operation));
  }
  std::vector<std::string> waits;
  waits.reserve(by_rarity.size());
  for (const auto& entry : by_rarity) waits.push_back(entry.second);
  return fmt::format(" Waiting: {}.", join_first_few(std::move(waits), "; "));
}

}  // namespace weft
