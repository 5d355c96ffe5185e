#include "parallel/slow_ranks.h"

#include <algorithm>

#include "base/units.h"

namespace weft {
namespace {

constexpr int64_t steps_per_measurement = 10;
constexpr int strikes_to_name = 3;
constexpr int strikes_to_repeat = 100;
constexpr double slow_fraction_of_step = 0.2;
/// A delay of fewer seconds than this is put down to the operating system's scheduling.
constexpr double least_delay = 0.02;

double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

}  // namespace

SlowRanks::SlowRanks(World& world, Network& network, const Layout& layout)
    : world_(world),
      network_(network),
      stage_ranks_(layout.stage_ranks()),
      strikes_(world.size()) {}

std::optional<std::string> SlowRanks::after_step(double step_seconds) {
  if (stage_ranks_ == 1) return std::nullopt;
  const int64_t phase = ++steps_ % steps_per_measurement;
  if (phase == steps_per_measurement - 1) network_.start_timing();
  if (phase != 0) return std::nullopt;
  std::vector<double> seconds(world_.size() + 1);
  seconds[world_.rank()] = network_.stop_timing();
  seconds.back() = step_seconds;
  world_.max(seconds);
  return judge(seconds, seconds.back());
}

std::optional<std::string> SlowRanks::judge(const std::vector<double>& waited,
                                            double step_seconds) {
  std::optional<std::string> warning;
  for (int first = 0; first < world_.size(); first += stage_ranks_) {
    const double usual = median({waited.begin() + first, waited.begin() + first + stage_ranks_});
    for (int rank = first; rank < first + stage_ranks_; ++rank) {
      // Collectives on two streams may wait at once.
      const double delay = std::min(usual - waited[rank], step_seconds);
      const bool slow = delay > std::max(slow_fraction_of_step * step_seconds, least_delay);
      strikes_[rank] = slow ? strikes_[rank] + 1 : 0;
      if (strikes_[rank] % strikes_to_repeat != strikes_to_name) continue;
      warning = (warning ? *warning + " " : "") +
                fmt::format(
                    "rank {} on host {} is slow: the others wait {} for it in a step of {}.", rank,
                    world_.host_of(rank), format_duration(delay), format_duration(step_seconds));
    }
  }
  if (warning) *warning += " Check its clocks, its binding and what else runs there.";
  return warning;
}

}  // namespace weft
