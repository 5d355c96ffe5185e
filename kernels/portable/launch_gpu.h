// The GPU implementation of launch.h. Include launch.h instead of this file.
#pragma once

#include "kernels/portable/backend.h"

namespace weft::portable {

constexpr int block_size = 256;

/// Launches with the light-weight hint. Without it, Kokkos passes a functor of over 512 bytes
/// through constant memory, which makes the launch wait.
template <class Policy, class Kernel>
void launch(const char* label, const Policy& policy, const Kernel& kernel) {
  namespace Hints = Kokkos::Experimental;
  Kokkos::parallel_for(label, Hints::require(policy, Hints::WorkItemProperty::HintLightWeight),
                       kernel);
}

/// `ResidentThreads` sets the launch bounds, in threads per SM. If it is 0, the compiler trades
/// registers against occupancy itself.
template <int ResidentThreads = 0, class Kernel>
void launch_threads(Stream& stream, const char* label, int64_t threads, const Kernel& kernel) {
  using Bounds = Kokkos::LaunchBounds<block_size, ResidentThreads / block_size>;
  using Policy = Kokkos::RangePolicy<ExecutionSpace, Bounds, Kokkos::IndexType<int64_t>>;
  launch(label, Policy(runtime_of(stream.device()).backend().space, 0, threads), kernel);
}

/// Returns how many packs a thread should load before it writes any, to have about `bytes` in
/// flight.
template <int W, class Kernel>
constexpr int batch_for([[maybe_unused]] int bytes) {
  if constexpr (SplitKernel<Kernel> && W > 1) {
    return std::max(1, bytes / static_cast<int>(sizeof(typename Kernel::template Input<W>)));
  } else {
    return 1;
  }
}

/// One thread of for_each_pack. It visits rows last to first, for the cache reuse that
/// Team::row_from_end describes.
template <int W, class Kernel>
struct PackThread {
  static constexpr int batch = batch_for<W, Kernel>(32);

  Kernel kernel;
  Divider by_row;
  int64_t packs;
  int64_t last_row;
  int64_t first_col;

  WEFT_INLINE void operator()(int64_t thread) const {
    if constexpr (SplitKernel<Kernel>) {
      const int64_t lane = thread & (warp_size - 1);
      const int64_t first = (thread - lane) * batch + lane;
      const auto each = [&](const auto& body) {
        each_element<batch>([&](int i) {
          const Divider::Result at = by_row(first + i * warp_size);
          if (first + i * warp_size < packs)
            body(i, last_row - at.quotient, first_col + at.remainder * W);
        });
      };
      typename Kernel::template Input<W> in[batch];
      each([&](int i, int64_t row, int64_t col) { in[i] = kernel.read(Width<W>{}, row, col); });
      each([&](int i, int64_t row, int64_t col) { kernel.write(Width<W>{}, row, col, in[i]); });
    } else {
      const Divider::Result at = by_row(thread);
      kernel(Width<W>{}, last_row - at.quotient, first_col + at.remainder * W);
    }
  }
};

template <int W, class Kernel>
void launch_packs(Stream& stream, const char* label, Area area, const Kernel& kernel) {
  using Thread = PackThread<W, Kernel>;
  const int64_t packs = area.rows * (area.cols / W);
  const int64_t threads =
      SplitKernel<Kernel> ? divide_up(packs, warp_size * Thread::batch) * warp_size : packs;
  launch_threads(stream, label, threads,
                 Thread{kernel, Divider(area.cols / W), packs, area.rows - 1, area.first_col});
}

/// One thread block of for_each_team. It holds either one team, or several teams of at most a warp
/// each.
template <class Kernel>
struct TeamBlock {
  Kernel kernel;
  Team team;
  int teams_per_block;
  int lane_bits;

  template <class Member>
  WEFT_INLINE void operator()(const Member& member) const {
    Team mine = team;
    mine.index =
        int64_t{member.league_rank()} * teams_per_block + (member.team_rank() >> lane_bits);
    mine.lane = member.team_rank() & ((1 << lane_bits) - 1);
    kernel(mine);
  }
};

/// The launch bounds limit register use so that `ResidentThreads` threads fit on one SM.
template <int MostLanes, int ResidentThreads = MostLanes, class Kernel>
void for_each_team(Stream& stream, const char* label, TeamWork work, const Kernel& kernel) {
  constexpr int shared_block = 128;
  static_assert(MostLanes >= shared_block);
  using Bounds = Kokkos::LaunchBounds<MostLanes, ResidentThreads / MostLanes>;
  const int threads = work.lanes > warp_size ? work.lanes : shared_block;
  const int teams_per_block = threads / work.lanes;
  const Team team{0, work.teams, work.rows, divide_up(work.rows, work.teams), 0, work.lanes};
  const Kokkos::TeamPolicy<ExecutionSpace, Bounds> policy(
      runtime_of(stream.device()).backend().space, narrow(divide_up(work.teams, teams_per_block)),
      threads);
  const int lane_bits = static_cast<int>(std::bit_width(static_cast<unsigned>(work.lanes - 1)));
  launch(label, policy, TeamBlock<Kernel>{kernel, team, teams_per_block, lane_bits});
}

/// One thread of sum_over_rows. It sums one pack of columns over every `groups`-th row.
template <int W, class Kernel>
struct SummingThread {
  /// Every thread's partial sum must be written and read back, so the kernels that read the least
  /// data use fewer threads.
  static constexpr int resident = sizeof(typename Kernel::template Input<W>) == 16 ? 512 : 1024;
  static constexpr int batch = batch_for<W, Kernel>(65536 / resident);

  Kernel kernel;
  Divider by_group;
  Area area;
  int64_t groups;
  Matrix<float> partials;

  WEFT_INLINE void operator()(int64_t thread) const {
    const Divider::Result at = by_group(thread);
    const int64_t col = at.remainder * W;
    typename Kernel::template Input<W> in[batch];
    decltype(kernel.write(Width<W>{}, 0, 0, in[0])) sums{};
    for (int64_t first = at.quotient; first < area.rows; first += batch * groups) {
      const auto each = [&](const auto& body) {
        each_element<batch>([&](int i) {
          if (first + i * groups < area.rows) body(i, area.rows - 1 - first - i * groups);
        });
      };
      each([&](int i, int64_t row) { in[i] = kernel.read(Width<W>{}, row, col); });
      each([&](int i, int64_t row) {
        const auto terms = kernel.write(Width<W>{}, row, col, in[i]);
        each_element<decltype(sums)::count>([&](int n) { sums.packs[n] += terms.packs[n]; });
      });
    }
    each_element<decltype(sums)::count>(
        [&](int n) { store(partials.at(at.quotient, n * area.cols + col), sums.packs[n]); });
  }
};

/// Writes partial column sums to `partials`, and returns the rows that it filled.
template <int W, class Kernel>
Tensor sum_over_rows(Stream& stream, const char* label, Area area, const Tensor& partials,
                     const Kernel& kernel) {
  constexpr int resident = SummingThread<W, Kernel>::resident;
  const int64_t packs = area.cols / W;
  const int64_t groups =
      std::clamp<int64_t>(resident_teams(stream, 1, resident) / packs, 1, partials.rows);
  launch_threads<resident>(
      stream, label, groups * packs,
      SummingThread<W, Kernel>{kernel, Divider(packs), area, groups, partials});
  return partials.row_range(0, groups);
}

}  // namespace weft::portable
