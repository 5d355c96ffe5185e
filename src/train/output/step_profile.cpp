#include "train/output/step_profile.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/units.h"

namespace weft {
namespace {

constexpr int64_t tuning_steps = 3;

/// Sums the entries into one for each pair of region and kernel.
std::vector<ProfileEntry> merged(const std::vector<ProfileEntry>& entries) {
  std::map<std::pair<std::string, std::string>, ProfileEntry> kinds;
  for (const ProfileEntry& entry : entries) {
    ProfileEntry& kind = kinds[{entry.region, entry.kernel}];
    kind = {entry.region,
            entry.kernel,
            kind.calls + entry.calls,
            {kind.cost.bytes + entry.cost.bytes, kind.cost.flops + entry.cost.flops},
            kind.seconds + entry.seconds};
  }
  std::vector<ProfileEntry> totals;
  totals.reserve(kinds.size());
  for (const auto& [name, kind] : kinds) totals.push_back(kind);
  return totals;
}

std::vector<ProfileEntry> totals_by_kernel(std::vector<ProfileEntry> entries) {
  for (ProfileEntry& entry : entries) entry.region = "all";
  return merged(entries);
}

std::string rows_of(std::vector<ProfileEntry> entries, double steps, double step_seconds) {
  std::ranges::sort(entries, std::greater<>(), &ProfileEntry::seconds);
  std::string text;
  for (const ProfileEntry& entry : entries) {
    if (entry.seconds <= 0) continue;
    text += fmt::format("\n{:<20} {:<24} {:>7.0f} {:>9.3f} {:>6.1f} {:>7.0f} {:>8.1f}",
                        entry.region.empty() ? "other" : entry.region, entry.kernel,
                        static_cast<double>(entry.calls) / steps, 1e3 * entry.seconds / steps,
                        100 * entry.seconds / steps / step_seconds,
                        static_cast<double>(entry.cost.bytes) / entry.seconds / 1e9,
                        static_cast<double>(entry.cost.flops) / entry.seconds / 1e12);
  }
  return text;
}

}  // namespace

void StepProfile::begin_step() {
  if (const int64_t before = steps_begun_++; before != 0 && before != tuning_steps) return;
  kernels_.take();
  entries_.clear();
  steps_ = 0;
  seconds_ = 0;
}

void StepProfile::end_step(double seconds) {
  ++steps_;
  seconds_ += seconds;
}

void StepProfile::keep_entries() {
  for (ProfileEntry& entry : kernels_.take()) entries_.push_back(std::move(entry));
  entries_ = merged(entries_);
}

void StepProfile::leave_out(const std::function<void()>& work) {
  keep_entries();
  work();
  kernels_.take();
}

std::string StepProfile::take_table() {
  keep_entries();
  const auto steps = static_cast<double>(steps_);
  const double step_seconds = seconds_ / steps;
  return fmt::format(
      "Rank 0, means over {} of {}:\n{:<20} {:<24} {:>7} {:>9} {:>6} {:>7} {:>8}{}\n{}",
      format_count(steps_, "step"), format_duration(step_seconds), "phase", "kernel", "calls", "ms",
      "%", "GB/s", "TFLOP/s", rows_of(entries_, steps, step_seconds),
      rows_of(totals_by_kernel(entries_), steps, step_seconds));
}

}  // namespace weft
