// The three ways to run a kernel. No result depends on the number of CPU threads.
//
// for_each_pack   `kernel(width, row, col)` for every pack of a matrix. A kernel that reads little
//                 splits that into `Input<W> in = kernel.read(width, row, col)` and
//                 `kernel.write(width, row, col, in)`, so that a GPU thread can keep several reads
//                 under way.
// sum_over_rows   The split form, where `write` returns packs to be summed down the columns.
// for_each_team   `kernel(team)`, for kernels that reduce along rows.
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

/// `teams` teams share `rows` rows of `cols` elements.
struct TeamWork {
  int64_t rows;
  int64_t cols;
  int64_t teams;
  int lanes;  ///< From lanes_for().
};

/// What `write` returns to sum_over_rows: a pack for each of N matrices that lie side by side.
template <int W, int N>
struct Summands {
  static constexpr int count = N;
  Floats<W> packs[N];
};

template <class Kernel>
concept SplitKernel = requires {
  typename Kernel::template Input<1>;
};

/// How many teams run at once on a GPU. On a CPU, a fixed number that is enough for its threads.
int64_t resident_teams(Stream& stream, int lanes, int threads_per_multiprocessor);

inline int64_t bytes_of(std::initializer_list<Tensor> tensors) {
  int64_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.bytes();
  return bytes;
}

/// Whether `tensor` is absent, or has the shape and type of `model`.
inline bool absent_or_like(const Tensor& tensor, const Tensor& model) {
  return !tensor ||
         (tensor.rows == model.rows && tensor.cols == model.cols && tensor.dtype == model.dtype);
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

/// Uses packs of W if `packs_fit`, and single elements for the columns that remain.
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
