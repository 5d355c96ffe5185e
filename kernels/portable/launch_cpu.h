// The CPU implementation of launch.h. Include launch.h instead of this file.
#pragma once

#include "kernels/portable/host_loop.h"

namespace weft::portable {

/// Runs the tasks through Kokkos, on as many threads as the number of `elements` justifies.
void run_tasks(Stream& stream, const char* label, int64_t tasks, int64_t elements,
               const TaskRange& range);

template <int W, class Kernel>
void launch_packs(Stream& stream, const char* label, Area area, const Kernel& kernel) {
  const int64_t packs = area.cols / W;
  const auto loop = [=](int64_t first, int64_t last) {
    for (int64_t row = first / packs; row * packs < last; ++row) {
      const int64_t begin = area.first_col + std::max<int64_t>(first - row * packs, 0) * W;
      const int64_t end = area.first_col + std::min(last - row * packs, packs) * W;
      for (int64_t col = begin; col < end; col += W) {
        if constexpr (SplitKernel<Kernel>) {
          kernel.write(Width<W>{}, row, col, kernel.read(Width<W>{}, row, col));
        } else {
          kernel(Width<W>{}, row, col);
        }
      }
    }
  };
  run_tasks(stream, label, area.rows * packs, area.rows * area.cols, vectorised(loop));
}

template <int MostLanes, int ResidentThreads = MostLanes, class Kernel>
void for_each_team(Stream& stream, const char* label, TeamWork work, const Kernel& kernel) {
  const int64_t turns = divide_up(work.rows, work.teams);
  const auto loop = [=](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      kernel(Team{index, work.teams, work.rows, turns});
    }
  };
  run_tasks(stream, label, work.teams, work.rows * work.cols, vectorised(loop));
}

/// Writes partial column sums to `partials`, and returns the rows that it filled.
template <int W, class Kernel>
Tensor sum_over_rows(Stream& stream, const char* label, Area area, const Tensor& partials,
                     const Kernel& kernel) {
  const auto sum = [=](const Team& team) {
    float* sums = Matrix<float>(partials).at(team.index, 0);
    std::fill_n(sums, partials.cols, 0.0F);
    for (int64_t turn = 0; team.row(turn) >= 0; ++turn) {
      const int64_t row = team.row(turn);
      for (int64_t col = 0; col < area.cols; col += W) {
        const auto terms = kernel.write(Width<W>{}, row, col, kernel.read(Width<W>{}, row, col));
        for (int n = 0; n < terms.count; ++n) add_to(sums + n * area.cols + col, terms.packs[n]);
      }
    }
  };
  for_each_team<1>(stream, label, {area.rows, area.cols, partials.rows, 1}, sum);
  return partials;
}

}  // namespace weft::portable
