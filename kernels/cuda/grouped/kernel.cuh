// CUTLASS's grouped GEMM for Hopper. A small kernel writes each expert's shape and pointers on the
// device, so the host never waits for the offsets.
#pragma once

#include <cutlass/cutlass.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

// This header must be included after those above, on which it depends.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include "kernels/cuda/grouped/adding_store.cuh"
#include "kernels/cuda/grouped/problem.h"

namespace weft::grouped {

using Extents = cute::Shape<int, int, int>;

/// The tile shape and kernel schedule. Two warp groups cooperate on each tile or, with `pingpong`,
/// alternate tiles so that one multiplies while the other stores.
template <int rows, int cols, int depth, bool pingpong, bool fast_sums = false>
struct Tiling {
  using Tile = cute::Shape<cute::Int<rows>, cute::Int<cols>, cute::Int<depth>>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
  using Schedule = std::conditional_t<
      pingpong, cutlass::gemm::KernelPtrArrayTmaWarpSpecializedPingpong,
      std::conditional_t<fast_sums,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8FastAccum,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative>>;
  using EpilogueSchedule =
      std::conditional_t<pingpong, cutlass::epilogue::PtrArrayTmaWarpSpecializedPingpong,
                         cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative>;
};

template <Product product, Format format>
constexpr auto tiling_for() {
  if constexpr (format == Format::fp8 && product == Product::forward) {
    return Tiling<128, 256, 128, false, true>{};
  } else if constexpr (format == Format::fp8) {
    // The tile is smaller because accumulating at full fp32 precision takes twice the registers.
    return Tiling<128, 128, 128, false>{};
  } else if constexpr (product == Product::weight_gradient) {
    // The weight gradient has a short K dimension and fp32 output tiles, so the ping-pong schedule
    // is used to overlap the stores with the main loop.
    return Tiling<128, 128, 64, true>{};
  } else {
    return Tiling<128, 256, 64, false>{};
  }
}

namespace fusion = cutlass::epilogue::fusion;

template <template <class> class Operation, class Result, class... Inputs>
using Step = fusion::Sm90EVT<
    fusion::Sm90Compute<Operation, Result, float, cutlass::FloatRoundStyle::round_to_nearest>,
    Inputs...>;
using TwoScales = fusion::Sm90ScalarBroadcast<float, cute::Stride<cute::_0, cute::_0, cute::_0>, 2>;

template <Product product, Format format>
struct Types {
  static constexpr bool accumulates = product == Product::weight_gradient;
  static constexpr bool fp8 = format == Format::fp8;
  using Tiles = decltype(tiling_for<product, format>());
  using Wide = std::conditional_t<format == Format::fp16, cutlass::half_t, cutlass::bfloat16_t>;
  using FactorB = std::conditional_t<fp8, cutlass::float_e4m3_t, Wide>;
  using FactorA =
      std::conditional_t<fp8 && product != Product::forward, cutlass::float_e5m2_t, FactorB>;
  using Result = std::conditional_t<accumulates, float, Wide>;
  using ByRow = cutlass::layout::RowMajor;
  using ByColumn = cutlass::layout::ColumnMajor;
  using LayoutA = std::conditional_t<accumulates && !fp8, ByColumn, ByRow>;
  using LayoutB = std::conditional_t<product == Product::forward || fp8, ByColumn, ByRow>;
  static constexpr int factor_pack = 16 / sizeof(FactorB);
  static constexpr int result_pack = 16 / sizeof(Result);

  using Finish =
      std::conditional_t<fp8, Step<cutlass::multiplies, Result, TwoScales, fusion::Sm90AccFetch>,
                         Step<cutlass::epilogue::thread::Identity, Result, fusion::Sm90AccFetch>>;
  using Storing = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, typename Tiles::Tile,
      typename Tiles::Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, void,
      ByRow*, result_pack, Result, ByRow*, result_pack, typename Tiles::EpilogueSchedule,
      Finish>::CollectiveOp;
  using Epilogue =
      std::conditional_t<accumulates, typename WithAddingStore<Storing>::Type, Storing>;
  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, FactorA, LayoutA*, factor_pack, FactorB,
      LayoutB*, factor_pack, float, typename Tiles::Tile, typename Tiles::Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Tiles::Schedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Extents>,
                                                      MainLoop, Epilogue>;
};

/// One operand's address and stride for each expert.
template <class Element, class Stride>
struct Column {
  Element** addresses;
  Stride* strides;

  Column(void* memory, int experts)
      : addresses(static_cast<Element**>(memory)),
        strides(reinterpret_cast<Stride*>(addresses + experts)) {
    static_assert(sizeof(Stride) == sizeof(std::int64_t), "only the row stride may vary");
  }

  __device__ void set(int expert, Operand operand, std::int64_t first,
                      bool transposed = false) const {
    addresses[expert] =
        static_cast<Element*>(operand.data) + first * (transposed ? 1 : operand.stride);
    constexpr int varying = cute::is_static_v<decltype(cute::get<0>(Stride{}))> ? 1 : 0;
    cute::get<varying>(strides[expert]) = operand.stride;
  }
};

template <class Kernel>
struct Table {
  Column<const typename Kernel::ElementA, typename Kernel::InternalStrideA> a;
  Column<const typename Kernel::ElementB, typename Kernel::InternalStrideB> b;
  Column<typename Kernel::ElementD, typename Kernel::InternalStrideD> d;
  Extents* extents;

  Table(void* memory, int experts)
      : a(memory, experts),
        b(a.strides + experts, experts),
        d(b.strides + experts, experts),
        extents(reinterpret_cast<Extents*>(d.strides + experts)) {}
};

template <Product product, bool fp8, class Kernel>
__global__ void describe_experts(Problem problem, Table<Kernel> table) {
  for (int expert = threadIdx.x; expert < problem.experts; expert += blockDim.x) {
    const int first = problem.offsets[expert];
    const int rows = problem.offsets[expert + 1] - first;
    const std::int64_t stacked = std::int64_t{expert} * problem.out;
    if constexpr (product == Product::weight_gradient) {
      const std::int64_t start =
          fp8 ? (std::int64_t{first} / problem.spacing + expert) * problem.spacing : first;
      table.a.set(expert, problem.a, start, fp8);
      table.b.set(expert, problem.b, start, fp8);
      table.d.set(expert, problem.d, stacked);
    } else {
      table.a.set(expert, problem.a, first);
      table.b.set(expert, problem.b, stacked, fp8 && product == Product::input_gradient);
      table.d.set(expert, problem.d, first);
    }
    if constexpr (product == Product::forward) {
      table.extents[expert] = {rows, problem.out, problem.in};
    } else if constexpr (product == Product::input_gradient) {
      table.extents[expert] = {rows, problem.in, problem.out};
    } else {
      // An expert without rows gets M = 0 and so no tiles, because a tile with K = 0 would store
      // uninitialised accumulators.
      table.extents[expert] = {rows > 0 ? problem.out : 0, problem.in, rows};
    }
  }
}

template <Product product, Format format>
const char* launch(const Problem& problem) {
  using Kernel = typename Types<product, format>::Kernel;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  using Order = typename Kernel::TileScheduler::RasterOrderOptions;
  const auto stream = static_cast<cudaStream_t>(problem.stream);
  const Table<Kernel> table(problem.scratch, problem.experts);

  typename Gemm::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGrouped,
      {problem.experts, table.extents, nullptr},
      {table.a.addresses, table.a.strides, table.b.addresses, table.b.strides},
      {{}, nullptr, nullptr, table.d.addresses, table.d.strides},
      {problem.gpu, problem.blocks}};
  if constexpr (format == Format::fp8) {
    arguments.epilogue.thread.op_0.scalar_ptrs[0] = problem.a.scale;
    arguments.epilogue.thread.op_0.scalar_ptrs[1] = problem.b.scale;
  }
  // Rasterising along N keeps an expert's weights in the cache, however many rows the expert has.
  arguments.scheduler.raster_order = Order::AlongN;
  if (Gemm::get_workspace_size(arguments) > tensor_map_bytes) return "too many thread blocks";

  describe_experts<product, format == Format::fp8><<<1, 256, 0, stream>>>(problem, table);
  void* tensor_maps = static_cast<char*>(problem.scratch) + table_bytes(problem.experts);
  const cutlass::Status status = Gemm().run(arguments, tensor_maps, stream);
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}

}  // namespace weft::grouped
