#include "parallel/traffic_check.h"

#include <algorithm>
#include <list>
#include <map>
#include <set>

namespace weft {
namespace {

struct RankState {
  std::vector<int> meeting_of;  ///< Maps this rank's group numbers to job-wide ones.
  size_t next = 0;
  const Call* open = nullptr;  ///< The call that the rank is blocked in.
  std::list<Transfer> sends;   ///< The open exchange's messages that are not yet delivered.
  std::list<Transfer> receives;
};

class Replay {
 public:
  explicit Replay(std::span<const Traffic> ranks) : ranks_(ranks), states_(ranks.size()) {
    std::map<std::pair<Group, Stream::Role>, int> numbers;
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      for (size_t index = 0; index < ranks[rank].groups.size(); ++index) {
        const std::pair key(ranks[rank].groups[index], ranks[rank].roles[index]);
        const auto entry = numbers.try_emplace(key, static_cast<int>(numbers.size())).first;
        states_[rank].meeting_of.push_back(entry->second);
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
    for (int rank = 0; rank < std::ssize(states_); ++rank) {
      if (states_[rank].open != nullptr) report_deadlock(rank);
    }
  }

 private:
  void enter_next_call(int rank) {
    RankState& state = states_[rank];
    if (state.next == ranks_[rank].order.size()) return;
    state.open = &ranks_[rank].call(state.next++);
    const Call& call = *state.open;
    if (call.operation != Operation::exchange) return join_collective(rank);
    state.sends.assign(call.sends.begin(), call.sends.end());
    state.receives.assign(call.receives.begin(), call.receives.end());
    for (const Transfer& send : call.sends) deliver(rank, send.peer);
    for (const Transfer& receive : call.receives) deliver(receive.peer, rank);
  }

  void join_collective(int rank) {
    std::vector<int>& arrived = arrived_[meeting(rank)];
    arrived.push_back(rank);
    const Call& own = *states_[rank].open;
    const Call& first = *states_[arrived[0]].open;
    if (own.operation != first.operation || own.dtype != first.dtype || own.bytes != first.bytes) {
      fail("weft's collectives mismatch: {}, but {}", state_of(arrived[0]), state_of(rank));
    }
    if (arrived.size() < group(rank).size()) return;
    for (const int member : arrived) release(member);
    arrived.clear();
  }

  /// Delivers the first message from one rank to another, if both ends have posted it.
  void deliver(int from, int to) {
    RankState& sender = states_.at(from);
    RankState& receiver = states_.at(to);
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
      if (states_[end].sends.empty() && states_[end].receives.empty()) release(end);
    }
  }

  void release(int rank) {
    states_[rank].open = nullptr;
    ready_.push_back(rank);
  }

  /// Follows who waits for whom, to a cycle or to a rank that has finished.
  [[noreturn]] void report_deadlock(int rank) const {
    std::string chain;
    for (std::set<int> seen; seen.insert(rank).second; rank = awaited_by(rank)) {
      chain += (chain.empty() ? "" : "; ") + state_of(rank);
      if (states_[rank].open == nullptr) break;
    }
    fail("weft's collectives deadlock: {}", chain);
  }

  int awaited_by(int rank) const {
    const RankState& state = states_[rank];
    if (!state.sends.empty()) return state.sends.front().peer;
    if (!state.receives.empty()) return state.receives.front().peer;
    const std::vector<int>& arrived = arrived_[meeting(rank)];
    return *std::ranges::find_if(
        group(rank), [&](int member) { return std::ranges::count(arrived, member) == 0; });
  }

  std::string state_of(int rank) const {
    const RankState& state = states_.at(rank);
    if (state.open == nullptr) return fmt::format("rank {} has finished", rank);
    return fmt::format("rank {} is in call {}, {} of {} bytes of {} among {}", rank, state.next,
                       name_of(state.open->operation), state.open->bytes,
                       name_of(state.open->dtype), describe(group(rank)));
  }

  const Group& group(int rank) const { return ranks_[rank].groups[states_[rank].open->group]; }
  int meeting(int rank) const { return states_[rank].meeting_of[states_[rank].open->group]; }

  std::span<const Traffic> ranks_;
  std::vector<RankState> states_;
  std::vector<int> ready_;
  std::vector<std::vector<int>> arrived_;  ///< For each group, the ranks in its next collective.
};

}  // namespace

void check_traffic(std::span<const Traffic> ranks) { Replay(ranks).run(); }

}  // namespace weft
