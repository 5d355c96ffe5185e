#include "kernels/profile.h"

#include <deque>
#include <map>

#include "kernels/dry_listener.h"
#include "kernels/lap_clock.h"
#include "kernels/runtime/host_launch.h"
#include "kernels/runtime/state.h"

namespace weft {
namespace {

template <class Value>
using ByName = std::map<std::string, Value, std::less<>>;

/// Looks up `name` without constructing a string, because these lookups dominate the dry run of a
/// large job.
template <class Value>
auto& find_or_add(ByName<Value>& values, std::string_view name) {
  const auto found = values.find(name);
  return found != values.end() ? *found : *values.emplace(name, Value{}).first;
}

struct Totals {
  int64_t calls = 0;
  Cost cost;
  double seconds = 0;
};

struct Timing {
  Totals* totals = nullptr;
  Event start;
  Event stop;
};

}  // namespace

struct Profile::State {
  Device& device;
  DryListener* listener = nullptr;
  ByName<ByName<Totals>> regions;
  std::vector<ByName<Totals>*> open_regions;
  int open_launches = 0;
  Timing open_timing;
  /// Pending timings. Each is read only after its events complete, so that profiling never blocks
  /// the host.
  std::deque<Timing> timings;

  Totals& count(std::string_view kernel, Cost cost) {
    Totals& totals = find_or_add(*open_regions.back(), kernel).second;
    ++totals.calls;
    totals.cost.bytes += cost.bytes;
    totals.cost.flops += cost.flops;
    return totals;
  }

  void read_timings() {
    Backend& backend = *device.state().backend;
    while (!timings.empty() && backend.happened(timings.front().stop)) {
      const Timing& timing = timings.front();
      timing.totals->seconds += backend.seconds_between(timing.start, timing.stop);
      timings.pop_front();
    }
  }
};

Profile::Profile(Device& device) : state_(new State{.device = device}) {
  state_->open_regions.push_back(&state_->regions[""]);
}

Profile::~Profile() = default;

std::vector<ProfileEntry> Profile::take() {
  if (!state_->device.dry()) {
    state_->device.synchronize();
    state_->read_timings();
  }
  std::vector<ProfileEntry> entries;
  for (auto& [region, kernels] : state_->regions) {
    for (auto& [kernel, totals] : kernels) {
      if (totals.calls == 0) continue;
      entries.push_back({region, kernel, totals.calls, totals.cost, totals.seconds});
      totals = {};
    }
  }
  return entries;
}

void listen_to(Device& device, DryListener& listener) {
  expect(device.dry(), "a dry device to listen to");
  device.profile().state().listener = &listener;
}

DryListener* listener_of(Device& device) { return device.profile().state().listener; }

Region::Region(Device& device, std::string_view name) : device_(device) {
  Profile::State& profile = device.profile().state();
  auto& [kept_name, kernels] = find_or_add(profile.regions, name);
  profile.open_regions.push_back(&kernels);
  if (profile.listener != nullptr) profile.listener->open_region(kept_name);
  if (device.dry()) return;
  if (LapClock* clock = device.state().lap_clock) clock->open_region(kept_name);
  device.state().backend->push_range(kept_name.c_str());
  device.state().kokkos->push_region(name);
}

Region::~Region() {
  device_.profile().state().open_regions.pop_back();
  if (DryListener* listener = listener_of(device_)) listener->close_region();
  if (device_.dry()) return;
  if (LapClock* clock = device_.state().lap_clock) clock->close_region();
  device_.state().kokkos->pop_region();
  device_.state().backend->pop_range();
}

Launch::Launch(Stream& stream, std::string_view kernel, Cost cost) : stream_(stream) {
  Device& device = stream.device();
  if (!device.dry() && stream.role() == Stream::Role::compute) {
    device.state().sharing.note_kernel(kernel, cost);
  }
  if (!device.dry() && !device.options().profile) return;
  Profile::State& profile = device.profile().state();
  if (profile.open_launches == 0) {
    Totals& totals = profile.count(kernel, cost);
    if (profile.listener != nullptr) profile.listener->launch(stream.role(), kernel, cost);
    if (!device.dry()) {
      profile.read_timings();
      profile.open_timing = {&totals, device.state().backend->record_time(stream.role())};
    }
  }
  ++profile.open_launches;
}

Launch::~Launch() {
  Device& device = stream_.device();
  if (!device.dry() && !device.options().profile) return;
  Profile::State& profile = device.profile().state();
  if (--profile.open_launches > 0 || device.dry()) return;
  try {
    profile.open_timing.stop = device.state().backend->record_time(stream_.role());
    profile.timings.push_back(std::move(profile.open_timing));
  } catch (const std::exception&) {
    // A destructor must not throw, and a failed device reports its error again at the next wait.
    profile.open_timing = {};
  }
}

bool Launch::dry() const { return stream_.device().dry(); }

HostLaunch::HostLaunch(Device& device, std::string_view kernel, Cost cost) {
  Profile::State& profile = device.profile().state();
  if (profile.listener != nullptr) profile.listener->work_on_host(cost);
  if (!device.dry() && device.options().profile) seconds_ = &profile.count(kernel, cost).seconds;
}

HostLaunch::~HostLaunch() {
  if (seconds_ != nullptr) *seconds_ += seconds_since(start_);
}

}  // namespace weft
