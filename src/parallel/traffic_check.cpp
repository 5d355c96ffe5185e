#include "parallel/traffic_check.h"

#include <algorithm>
#include <list>
#include <map>
#include <set>

namespace weft {
namespace {

struct Player {
  std::vector<int> meeting_of;  ///< Maps this rank's group numbers to job-wide ones.
  size_t next = 0;
  const Call* open = nullptr;  ///< The call that the rank is blocked in.
  std::list<Transfer> sends;   ///< The open exchange's messages that are not yet delivered.
  std::list<Transfer> receives;
};

class Replay {
 public:
  explicit Replay(std::span<const Traffic> ranks) : ranks_(ranks), players_(ranks.size()) {
    std::map<Group, int> numbers;
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      for (const Group& group : ranks[rank].groups) {
        const auto entry = numbers.try_emplace(group, static_cast<int>(numbers.size())).first;
        players_[rank].meeting_of.push_back(entry->second);
      }
      ready_.push_back(rank);
    }
    arrived_.resize(numbers.size());
  }

  void run() {
    while (!ready_.empty()) {
      const int rank = ready_.back();
      ready_.pop_back();
      enter_next_call(rank);
    }
    for (int rank = 0; rank < std::ssize(players_); ++rank) {
      if (players_[rank].open != nullptr) report_deadlock(rank);
    }
  }

 private:
  void enter_next_call(int rank) {
    Player& player = players_[rank];
    if (player.next == ranks_[rank].calls.size()) return;
    player.open = &ranks_[rank].calls[player.next++];
    const Call& call = *player.open;
    if (call.operation != Operation::exchange) return join_collective(rank);
    player.sends.assign(call.sends.begin(), call.sends.end());
    player.receives.assign(call.receives.begin(), call.receives.end());
    for (const Transfer& send : call.sends) deliver(rank, send.peer);
    for (const Transfer& receive : call.receives) deliver(receive.peer, rank);
  }

  void join_collective(int rank) {
    std::vector<int>& arrived = arrived_[meeting(rank)];
    arrived.push_back(rank);
    const Call& own = *players_[rank].open;
    const Call& first = *players_[arrived[0]].open;
    if (own.operation != first.operation || own.dtype != first.dtype || own.bytes != first.bytes) {
      fail("weft's collectives mismatch: {}, but {}", state_of(arrived[0]), state_of(rank));
    }
    if (arrived.size() < group(rank).size()) return;
    for (const int member : arrived) release(member);
    arrived.clear();
  }

  /// Delivers the first message from one rank to another, if both ends have posted it.
  void deliver(int from, int to) {
    Player& sender = players_.at(from);
    Player& receiver = players_.at(to);
    const auto send = std::ranges::find(sender.sends, to, &Transfer::peer);
    const auto receive = std::ranges::find(receiver.receives, from, &Transfer::peer);
    if (send == sender.sends.end() || receive == receiver.receives.end()) return;
    if (meeting(from) != meeting(to)) return;
    if (send->dtype != receive->dtype || send->bytes != receive->bytes) {
      fail("weft's messages mismatch: rank {} sends {} bytes of {} where rank {} expects {} of {}",
           from, send->bytes, name_of(send->dtype), to, receive->bytes, name_of(receive->dtype));
    }
    sender.sends.erase(send);
    receiver.receives.erase(receive);
    for (const int end : {from, to}) {
      if (players_[end].sends.empty() && players_[end].receives.empty()) release(end);
    }
  }

  void release(int rank) {
    players_[rank].open = nullptr;
    ready_.push_back(rank);
  }

  /// Follows who waits for whom, to a cycle or to a rank that has finished.
  [[noreturn]] void report_deadlock(int rank) const {
    std::string chain;
    for (std::set<int> seen; seen.insert(rank).second; rank = awaited_by(rank)) {
      chain += (chain.empty() ? "" : "; ") + state_of(rank);
      if (players_[rank].open == nullptr) break;
    }
    fail("weft's collectives deadlock: {}", chain);
  }

  int awaited_by(int rank) const {
    const Player& player = players_[rank];
    if (!player.sends.empty()) return player.sends.front().peer;
    if (!player.receives.empty()) return player.receives.front().peer;
    const std::vector<int>& arrived = arrived_[meeting(rank)];
    return *std::ranges::find_if(
        group(rank), [&](int member) { return std::ranges::count(arrived, member) == 0; });
  }

  std::string state_of(int rank) const {
    const Player& player = players_.at(rank);
    if (player.open == nullptr) return fmt::format("rank {} has finished", rank);
    return fmt::format("rank {} is in call {}, {} of {} bytes of {} among {}", rank, player.next,
                       name_of(player.open->operation), player.open->bytes,
                       name_of(player.open->dtype), describe(group(rank)));
  }

  const Group& group(int rank) const { return ranks_[rank].groups[players_[rank].open->group]; }
  int meeting(int rank) const { return players_[rank].meeting_of[players_[rank].open->group]; }

  std::span<const Traffic> ranks_;
  std::vector<Player> players_;
  std::vector<int> ready_;
  std::vector<std::vector<int>> arrived_;  ///< For each group, the ranks in its next collective.
};

}  // namespace

void check_traffic(std::span<const Traffic> ranks) { Replay(ranks).run(); }

}  // namespace weft
