#include "train/output/step_profile.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/units.h"

namespace weft {
namespace {

constexpr int64_t tuning_steps = 3;

void add_to(StepProfile::Totals& totals, const std::string& region, const ProfileEntry& entry) {
  ProfileEntry& total = totals[{region, entry.kernel}];
  total = {region,
           entry.kernel,
           total.calls + entry.calls,
           {total.cost.bytes + entry.cost.bytes, total.cost.flops + entry.cost.flops},
           total.seconds + entry.seconds};
}

std::string rows_of(const StepProfile::Totals& totals, double steps, double step_seconds) {
  std::vector<ProfileEntry> entries;
  for (const auto& [name, total] : totals) entries.push_back(total);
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
  by_region_ = by_kernel_ = {};
  steps_ = 0;
  seconds_ = 0;
}

void StepProfile::end_step(double seconds) {
  ++steps_;
  seconds_ += seconds;
}

void StepProfile::keep_entries() {
  for (const ProfileEntry& entry : kernels_.take()) {
    add_to(by_region_, entry.region, entry);
    add_to(by_kernel_, "all", entry);
  }
}

void StepProfile::leave_out(const std::function<void()>& work) {
  keep_entries();
  work();
  kernels_.take();
}

std::string StepProfile::take_table(int rank) {
  keep_entries();
  const auto steps = static_cast<double>(steps_);
  const double step_seconds = seconds_ / steps;
  return fmt::format(
      "Rank {}, means over {} of {}:\n{:<20} {:<24} {:>7} {:>9} {:>6} {:>7} {:>8}{}\n{}", rank,
      format_count(steps_, "step"), format_duration(step_seconds), "phase", "kernel", "calls", "ms",
      "%", "GB/s", "TFLOP/s", rows_of(by_region_, steps, step_seconds),
      rows_of(by_kernel_, steps, step_seconds));
}

}  // namespace weft
