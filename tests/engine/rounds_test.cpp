#include "model/moe/rounds.h"

#include <algorithm>
#include <random>

#include "tests/support/catch.h"

namespace weft {
namespace {

struct Routing {
  int members;
  int slices;
  int64_t experts;
  std::vector<int32_t> offsets;

  GroupCounts counts(std::vector<int64_t> room) {
    return {Tensor::over(offsets.data(), DType::i32, members, experts + 1), std::move(room),
            slices};
  }
};

template <class Count>
Routing routing_of(int members, int slices, int64_t experts, const Count& count) {
  Routing routing{members, slices, experts};
  for (int member = 0; member < members; ++member) {
    routing.offsets.push_back(0);
    for (int64_t expert = 0; expert < experts; ++expert) {
      routing.offsets.push_back(routing.offsets.back() + count(expert));
    }
  }
  return routing;
}

std::vector<Round::Run> runs_with(const std::vector<Round::Run>& runs, int peer) {
  std::vector<Round::Run> found = runs;
  std::erase_if(found, [&](const Round::Run& run) { return run.peer != peer; });
  return found;
}

/// Plays the messages between two members, and checks that each slot reaches its own expert once.
void check_delivery(const Routing& routing, int sender, const std::vector<Round>& sent,
                    int receiver, const std::vector<Round>& received) {
  const int64_t local = routing.experts * routing.slices / routing.members;
  const int32_t* offsets =
      routing.offsets.data() + sender * (routing.experts + 1) + receiver / routing.slices * local;
  int64_t next_slot = offsets[0];
  REQUIRE(sent.size() == received.size());
  for (size_t round = 0; round < sent.size(); ++round) {
    const auto sends = runs_with(sent[round].slot_runs, receiver);
    const auto receives = runs_with(received[round].expert_runs, sender);
    REQUIRE(sends.size() == receives.size());
    for (size_t index = 0; index < sends.size(); ++index) {
      const auto& [peer, first, count, is_kept] = sends[index];
      const int64_t expert = std::upper_bound(offsets, offsets + local + 1, first) - offsets - 1;
      const int64_t row = receives[index].first;
      REQUIRE((first == next_slot && count == receives[index].count &&
               first + count <= offsets[expert + 1] && is_kept == received[round].is_kept &&
               row >= received[round].offsets[expert] &&
               row + count <= received[round].offsets[expert + 1]));
      next_slot += count;
    }
  }
  REQUIRE(next_slot == offsets[local]);
}

TEST_CASE("under any routing, rounds deliver every slot within the capacity and the room") {
  const unsigned seed = GENERATE(range(0U, 60U));
  std::mt19937 random(seed);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  const int slices = 1 + below(2);
  const int blocks = 1 + below(4);
  const int experts = blocks * (1 + below(4));
  const int favourite = below(experts);
  const int others = below(3) * 20 + 1;  // With 1, the favourite gets every row.
  Routing routing = routing_of(blocks * slices, slices, experts, [&](int64_t expert) {
    return below(expert == favourite ? 200 : others);
  });
  std::vector<int64_t> room(routing.members);
  for (int64_t& rows : room) rows = below(400);
  const RoundLimits limits{1 + below(2), 1 + below(150)};
  CAPTURE(seed);

  std::vector<std::vector<Round>> plans(routing.members);
  for (int member = 0; member < routing.members; ++member) {
    plans[member] = plan_rounds(routing.counts(room), member, limits);
    int64_t kept = 0;
    for (const Round& round : plans[member]) {
      int64_t filled = 0;
      for (const Round::Run& run : round.expert_runs) {
        filled = run.first == filled ? filled + run.count : -1;
      }
      REQUIRE((filled == round.rows() && filled <= limits.capacity));
      kept += round.is_kept ? filled : 0;
    }
    CHECK(kept <= room[member]);
  }
  for (int sender = 0; sender < routing.members; ++sender) {
    for (int receiver = 0; receiver < routing.members; ++receiver) {
      check_delivery(routing, sender, plans[sender], receiver, plans[receiver]);
    }
  }
}

TEST_CASE("a nearly even routing is cut between experts, and a lone expert uses every link") {
  Routing many = routing_of(2, 1, 8, [](int64_t expert) { return 100 + narrow(expert); });
  const std::vector<Round> rounds = plan_rounds(many.counts({0, 0}), 0, {2, 520});
  REQUIRE(rounds.size() == 2);
  CHECK(rounds[0].offsets == std::vector<int32_t>{0, 200, 402, 402, 402});

  Routing lone = routing_of(4, 1, 4, [](int64_t) { return 100; });
  for (const Round& round : plan_rounds(lone.counts({0, 0, 0, 0}), 1, {2, 250})) {
    CHECK(round.expert_runs.size() == 4);
    CHECK(round.slot_runs.size() == 4);
  }
}

}  // namespace
}  // namespace weft
