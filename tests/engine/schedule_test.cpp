#include <algorithm>
#include <map>

#include "engine/schedule_simulator.h"
#include "tests/support/catch.h"

namespace weft {
namespace {

using Scheduler = Schedule (*)(const Layout&, int, int);

std::vector<Schedule> all_stages(Scheduler scheduler, const Layout& layout, int micro_batches) {
  std::vector<Schedule> stages(layout.pipeline);
  for (int s = 0; s < layout.pipeline; ++s) stages[s] = scheduler(layout, s, micro_batches);
  return stages;
}

/// A backward pass takes twice as long as a forward pass.
Simulation play(const Layout& layout, const std::vector<Schedule>& stages) {
  return simulate(layout, stages, {[](const Task& task) {
                    return task.direction == Direction::forward ? 1.0 : 2.0;
                  }});
}

/// Whether each of `passes` (virtual stages times directions) takes micro-batches 0, 1, ... and no
/// others.
bool runs_all_in_order(const std::vector<Schedule>& stages, size_t passes, int micro_batches) {
  std::map<std::pair<Direction, int>, int> next;
  for (const Schedule& schedule : stages) {
    for (const Action& action : schedule) {
      if (action.is_exchange()) continue;
      if (action.task.micro_batch != next[{action.task.direction, action.task.virtual_stage}]++) {
        return false;
      }
    }
  }
  return next.size() == passes &&
         std::ranges::all_of(next, [&](const auto& pass) { return pass.second == micro_batches; });
}

template <class Check>
void sweep(const Check& check) {
  for (int p = 1; p <= 16; ++p) {
    for (int v = 1; v <= 4; ++v) {
      for (int m = 1; m <= 64; ++m) {
        CAPTURE(p, v, m);
        check(Layout{.pipeline = p, .virtual_stages = v}, p, v, m);
      }
    }
  }
}

TEST_CASE("training schedules complete, with the published bubble and live micro-batches") {
  sweep([](const Layout& layout, int p, int v, int m) {
    const auto stages = all_stages(training_schedule, layout, m);
    REQUIRE(runs_all_in_order(stages, 2 * p * v, m));
    const Simulation result = play(layout, stages);

    // Narayanan et al. 2021: the bubble is (p - 1) / (v m) of the work. Fewer micro-batches than
    // stages take as long as the first one's way there and back, and then one pass each.
    const double work = 3.0 * v * m;
    REQUIRE(result.time == (m >= p ? work + 3.0 * (p - 1) : 3.0 * (p * v + m - 1)));

    // Korthikanti et al. 2022: the first stage holds p micro-batches, and 1 + (p - 1) / (p v) times
    // as much when interleaved. Each later stage holds one fewer, or two virtual stages fewer.
    for (int s = 0; s < p; ++s) {
      if (v == 1) {
        REQUIRE(result.live[s] == std::min(p - s, m));
      } else if (m % p == 0) {
        REQUIRE(result.live[s] == std::min(p * v + p - 1 - 2 * s, m * v));
      } else {
        REQUIRE(result.live[s] < 2 * p * v);
      }
    }
  });
}

TEST_CASE("evaluation schedules complete, with the bubble of the forward passes") {
  sweep([](const Layout& layout, int p, int v, int m) {
    const auto stages = all_stages(evaluation_schedule, layout, m);
    REQUIRE(runs_all_in_order(stages, p * v, m));
    REQUIRE(play(layout, stages).time == (m >= p ? v * m + p - 1 : p * v + m - 1));
  });
}

TEST_CASE("the busiest stage waits for no message once the pipeline is full") {
  const int v = GENERATE(1, 2, 3);
  const int busiest = GENERATE(0, 2, 3);
  const Layout layout{.pipeline = 4, .virtual_stages = v};
  const auto weight = [&](const Task& task) { return task.virtual_stage % 4 == busiest ? 5 : 4; };
  const PassTimes times{[&](const Task& task) {
                          return weight(task) * (task.direction == Direction::forward ? 1 : 2);
                        },
                        1};
  const auto time_of = [&](int m) {
    return simulate(layout, all_stages(training_schedule, layout, m), times).time;
  };
  CHECK(time_of(64) - time_of(32) == 32 * v * 15);
}

TEST_CASE("one stage or no micro-batch needs no exchange") {
  for (const Scheduler scheduler : {training_schedule, evaluation_schedule}) {
    CHECK(std::ranges::none_of(scheduler({.virtual_stages = 3}, 0, 4), &Action::is_exchange));
    CHECK(scheduler({.pipeline = 3}, 1, 0).empty());
    CHECK(scheduler({.pipeline = 3, .virtual_stages = 2}, 1, 0).empty());
  }
}

TEST_CASE("the simulator finds faults") {
  const Layout layout{.pipeline = 2, .virtual_stages = 2};
  auto stages = all_stages(training_schedule, layout, 4);

  SECTION("an activation taken for a gradient") {
    const auto gradient = std::ranges::find_if(stages[0], [](const Action& action) {
      return !action.receives.empty() && action.direction() == Direction::backward;
    });
    REQUIRE(gradient != stages[0].end());
    gradient->receives[0].consumer.direction = Direction::forward;
    CHECK_THROWS_WITH(play(layout, stages), ContainsSubstring("expects the input of the forward"));
  }
  SECTION("sends that count on a buffer") {
    for (Schedule& schedule : stages) {
      Schedule split;
      for (const Action& action : schedule) {
        if (!action.is_exchange()) split.push_back(action);
        if (!action.sends.empty()) split.push_back({.sends = action.sends});
        if (!action.receives.empty()) split.push_back({.receives = action.receives});
      }
      schedule = split;
    }
    CHECK_THROWS_WITH(play(layout, stages), ContainsSubstring("deadlock"));
  }
  SECTION("a task before its input") {
    std::swap(stages[1][0], stages[1][1]);
    CHECK_THROWS_WITH(play(layout, stages), ContainsSubstring("lacks its input"));
  }
  SECTION("a task left out") {
    stages[0].pop_back();
    CHECK_THROWS_WITH(play(layout, stages), ContainsSubstring("never runs"));
  }
}

}  // namespace
}  // namespace weft
