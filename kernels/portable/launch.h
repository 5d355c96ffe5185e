// The three ways to launch a portable kernel. No result depends on the number of CPU threads.
// pack.h defines a pack, and team.h a team.
//
//   for_each_pack  Calls `kernel(width, row, col)` for every pack of a matrix. A kernel that reads
//                  little data can instead define `Input<W> in = kernel.read(width, row, col)` and
//                  `kernel.write(width, row, col, in)`, so that a GPU thread can keep several
//                  loads in flight.
//   sum_over_rows  Takes a kernel with `read` and `write`, and sums the packs that `write` returns
//                  down the columns.
//   for_each_team  Calls `kernel(team)`, for kernels that reduce along rows.
#pragma once

#include "kernels/device.h"
#include "kernels/portable/team.h"

namespace weft::portable {

/// The columns [first_col, first_col + cols) of `rows` rows.
struct Area {
  int64_t rows;
  int64_t cols;
  int64_t first_col = 0;
};

/// The size of a for_each_team launch: `rows` rows of `cols` elements, divided among `teams` teams.
struct TeamWork {
  int64_t rows;
  int64_t cols;
  int64_t teams;
  int lanes;  ///< The threads per team, from lanes_for().
};

template <class Kernel>
concept SplitKernel = requires {
  typename Kernel::template Input<1>;
};

/// Returns the number of teams that are resident at once on a GPU. On a CPU it returns a constant
/// that is large enough to occupy the threads.
int64_t resident_teams(Stream& stream, int lanes, int threads_per_multiprocessor);

inline int64_t bytes_of(std::initializer_list<Tensor> tensors) {
  int64_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.bytes();
  return bytes;
}

inline bool same_shape(const Tensor& a, const Tensor& b) {
  return a.rows == b.rows && a.cols == b.cols;
}

/// Whether `tensor` is absent, or has the shape and type of `model`.
inline bool absent_or_like(const Tensor& tensor, const Tensor& model) {
  return !tensor || (same_shape(tensor, model) && tensor.dtype == model.dtype);
}

/// Whether `tensor` is absent, or is `size` contiguous elements of `dtype`.
inline bool absent_or_vector(const Tensor& tensor, DType dtype, int64_t size) {
  return !tensor || (tensor.dtype == dtype && tensor.size() == size && tensor.contiguous());
}

}  // namespace weft::portable

#ifdef __CUDACC__
#include "kernels/portable/launch_gpu.h"
#else
#include "kernels/portable/launch_cpu.h"
#endif

namespace weft::portable {

/// Runs `kernel` on packs of W elements if `packs_fit`, and on single elements for the remaining
/// columns.
template <int W, class Kernel>
void for_each_pack(Stream& stream, const char* label, Area area, bool packs_fit,
                   const Kernel& kernel) {
  const int64_t packed = packs_fit ? area.cols / W * W : 0;
  if (area.rows == 0) return;
  if (packed > 0) launch_packs<W>(stream, label, {area.rows, packed, area.first_col}, kernel);
  if (packed < area.cols) {
    launch_packs<1>(stream, label, {area.rows, area.cols - packed, area.first_col + packed},
                    kernel);
  }
}

}  // namespace weft::portable
