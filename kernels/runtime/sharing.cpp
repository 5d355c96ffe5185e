#include "kernels/sharing.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "kernels/gpu_sheets.h"
#include "kernels/runtime/state.h"

namespace weft::kernels {

void Sharing::expect_call(Stream& stream, int multiprocessors, double seconds) {
  if (gpu_.multiprocessors == 0 || stream.role() == Stream::Role::compute) return;
  if (stream.role() == Stream::Role::activations) {
    starts_.push_back(stream.record());
    ++calls_;
  }
  add_load(stream.role(), multiprocessors, seconds);
}

void Sharing::leave_room(int multiprocessors, int64_t bytes) {
  constexpr double node_link_rate = 360e9;
  if (gpu_.multiprocessors == 0) return;
  add_load(Stream::Role::activations, multiprocessors, static_cast<double>(bytes) / node_link_rate);
}

void Sharing::add_load(Stream::Role role, int multiprocessors, double seconds) {
  Load& load = loads_[static_cast<int>(role)];
  if (load.end <= now_) load = {0, now_};
  load = {std::max(load.multiprocessors, multiprocessors), load.end + seconds};
}

void Sharing::note_record(Stream::Role role, const Event& event) {
  if (gpu_.multiprocessors == 0) return;
  marks_[event.handle.get()] = {loads_[static_cast<int>(role)].end,
                                role == Stream::Role::activations ? calls_ : 0};
}

void Sharing::note_wait(const Event& event) {
  const auto found = marks_.find(event.handle.get());
  if (found == marks_.end()) return;
  now_ = std::max(now_, found->second.time);
  while (calls_ - std::ssize(starts_) < found->second.calls) starts_.pop_front();
}

void Sharing::note_kernel(std::string_view kernel, Cost cost) {
  kernel_start_ = now_;
  // Times matter only relative to the ends of calls, so the clock stands still between calls.
  const int taken = taken_at(now_);
  if (taken == 0) return;
  const double all = gpu_.multiprocessors;
  const double share = std::min(room_for(taken) / all, 0.5);
  const double seconds = std::max(static_cast<double>(cost.flops) / flop_rate(kernel),
                                  static_cast<double>(cost.bytes) / gpu_.memory_bandwidth);
  now_ += seconds + share * std::min(crowded_for(now_), seconds / (1 - share));
}

Sharing::Piece Sharing::next_piece(std::string_view kernel, const GemmShape& rest) const {
  constexpr double least_seconds = 10e-6;
  // To end the first piece too late costs less than to end it too early.
  constexpr double margin = 1.1;
  // A cut costs a launch, and on average part of a wave of tiles.
  constexpr double launch_seconds = 5e-6;
  constexpr double idle_waves = 0.35;
  constexpr int64_t tile_rows = 128;
  constexpr int64_t tile_cols = 256;

  const int room = room_for(taken_at(now_));
  const int left = gpu_.multiprocessors - room;
  if (!gpu_.limits_gemms || room == 0 || left < room) return {rest.rows};
  const auto seconds_of = [&](int64_t rows, int64_t cols) {
    return static_cast<double>(2 * rows * cols * rest.depth) / flop_rate(kernel);
  };
  const double seconds = seconds_of(rest.rows, rest.cols);
  if (seconds < least_seconds) return {rest.rows};

  // The first piece is a whole number of waves, so that a shape is cut in only a few ways.
  const double crowded = crowded_for(now_);
  const double wave_seconds = seconds_of(tile_rows, tile_cols) * gpu_.multiprocessors;
  const int64_t row_tiles = divide_up(rest.cols, tile_cols);
  const auto needed = static_cast<int64_t>(
      std::ceil(margin * crowded / wave_seconds * left / static_cast<double>(row_tiles)));
  const int64_t first = divide_up(needed * row_tiles, left) * left / row_tiles * tile_rows;

  const double stretch = static_cast<double>(room) / left;
  const double loss_if_limited = stretch * seconds;
  const double loss_if_cut =
      stretch * seconds_of(first, rest.cols) + launch_seconds + idle_waves * wave_seconds;
  if (crowded < std::min(loss_if_limited, loss_if_cut)) return {rest.rows};
  return {loss_if_cut < loss_if_limited ? first : rest.rows, left};
}

int Sharing::blocks_for(int64_t flops, int multiprocessors) const {
  // Late blocks would lose the time for which the collective runs, and fewer blocks lose a fixed
  // fraction of the kernel's time.
  const int taken = taken_at(kernel_start_);
  const int left = multiprocessors - taken;
  if (taken > 0 && left >= taken &&
      crowded_for(kernel_start_) * left > static_cast<double>(flops) / gpu_.flops * taken) {
    return left;
  }
  if (!expects_collectives_) return multiprocessors;
  // A block takes some microseconds to start, so a wave should last for hundreds.
  constexpr int64_t wave_flops = 150'000'000'000;
  constexpr int64_t most_waves = 4;
  return multiprocessors * narrow(std::clamp<int64_t>(flops / wave_flops, 1, most_waves));
}

// The compute stream has waited for all earlier calls, so this wait cannot be a long one.
void Sharing::let_call_start(Stream& compute) {
  if (!starts_.empty()) compute.wait(std::exchange(starts_.front(), {}));
}

int Sharing::taken_at(double time) const {
  int taken = 0;
  for (const Load& load : loads_) taken += load.end > time ? load.multiprocessors : 0;
  return taken;
}

double Sharing::crowded_for(double time) const {
  const int room = room_for(taken_at(time));
  double end = std::numeric_limits<double>::infinity();
  for (const Load& load : loads_) {
    if (load.end > time && room_for(taken_at(load.end)) < room) end = std::min(end, load.end);
  }
  return end - time;
}

double Sharing::flop_rate(std::string_view kernel) const {
  constexpr double fp8_speedup = 1.8;
  constexpr double attention_rate = 0.75;
  if (kernel.starts_with("attention")) return attention_rate * gpu_.flops;
  return kernel.ends_with("fp8") ? fp8_speedup * gpu_.flops : gpu_.flops;
}

Sharing& sharing_of(Device& device) { return device.state().sharing; }

void start_sharing(Device& device, Sharing::Gpu rates) {
  const Backend& backend = *device.state().backend;
  rates.multiprocessors = backend.multiprocessors();
  rates.limits_gemms = is_hopper(backend.capability());
  sharing_of(device).describe(rates);
}

}  // namespace weft::kernels
