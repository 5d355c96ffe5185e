#include "kernels/lap_clock.h"

#include "kernels/runtime/state.h"

namespace weft {

LapClock::LapClock(Device& device) : device_(device) {
  expect(!device.dry() && device.state().lap_clock == nullptr, "one clock on a real device");
  laps_.push_back({.start = now()});
  device.state().lap_clock = this;
}

LapClock::~LapClock() { device_.state().lap_clock = nullptr; }

Event LapClock::now() { return device_.state().backend->record_time(Stream::Role::compute); }

void LapClock::read_finished_waits() {
  Backend& backend = *device_.state().backend;
  for (; !waits_.empty() && backend.happened(waits_.front().stop); waits_.pop_front()) {
    const auto& [stalls, errand, start, stop] = waits_.front();
    stalls->push_back({errand, backend.seconds_between(start, stop)});
  }
}

std::vector<Lap> LapClock::take() {
  laps_.push_back({.start = now()});
  device_.compute().synchronize();
  read_finished_waits();
  Backend& backend = *device_.state().backend;
  std::vector<Lap> laps;
  for (; laps_.size() > 1; laps_.pop_front()) {
    OpenLap& open = laps_.front();
    laps.push_back(
        {open.region, backend.seconds_between(open.start, laps_[1].start), std::move(open.stalls)});
  }
  laps_.front().start = now();
  return laps;
}

void LapClock::open_region(std::string_view name) {
  if (regions_.empty()) laps_.push_back({name, now()});
  regions_.push_back(name);
}

void LapClock::close_region() {
  regions_.pop_back();
  try {
    if (regions_.empty()) laps_.push_back({.start = now()});
  } catch (const std::exception&) {
    // A Region's destructor must not throw, and a failed device fails again at the next wait.
  }
}

void LapClock::name_errand(Stream::Role role, const void* source, int detail) {
  errands_[role] = {role, source, detail, regions_.empty() ? std::string_view() : regions_.back()};
}

void LapClock::note_record(Stream::Role role, const Event& event) {
  errands_by_event_[event.handle.get()] = errands_.try_emplace(role, Errand{role}).first->second;
}

void LapClock::wait(const Event& event) {
  const auto found = errands_by_event_.find(event.handle.get());
  const bool is_timed =
      found != errands_by_event_.end() && found->second.role != Stream::Role::compute;
  Event start = is_timed ? now() : Event{};
  device_.state().backend->wait(Stream::Role::compute, event, device_.state().wait_check);
  if (!is_timed) return;
  waits_.push_back({&laps_.back().stalls, found->second, std::move(start), now()});
  read_finished_waits();
}

void name_errand(Stream& stream, const void* source, int detail) {
  LapClock* const clock = stream.device().state().lap_clock;
  if (clock != nullptr) clock->name_errand(stream.role(), source, detail);
}

}  // namespace weft
