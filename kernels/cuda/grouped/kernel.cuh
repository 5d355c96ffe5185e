// CUTLASS's grouped GEMM for Hopper, in fp8. A small kernel writes each expert's shape and pointers
// on the device, so the host never waits for the offsets.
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

namespace fusion = cutlass::epilogue::fusion;

template <template <class> class Operation, class Result, class... Inputs>
using Step = fusion::Sm90EVT<
    fusion::Sm90Compute<Operation, Result, float, cutlass::FloatRoundStyle::round_to_nearest>,
    Inputs...>;
using TwoScales = fusion::Sm90ScalarBroadcast<float, cute::Stride<cute::_0, cute::_0, cute::_0>, 2>;

template <Product product>
struct Types {
  static constexpr bool accumulates = product == Product::weight_gradient;
  // The gradients are summed at full fp32 precision, which takes twice the registers.
  static constexpr bool fast_sums = product == Product::forward;
  using Tile = cute::Shape<cute::_128, cute::Int<fast_sums ? 256 : 128>, cute::_128>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
  using Schedule =
      std::conditional_t<fast_sums,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8FastAccum,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative>;
  using FactorB = cutlass::float_e4m3_t;
  using FactorA = std::conditional_t<product == Product::forward, FactorB, cutlass::float_e5m2_t>;
  using Result = std::conditional_t<accumulates, float, cutlass::bfloat16_t>;
  using ByRow = cutlass::layout::RowMajor;
  using ByColumn = cutlass::layout::ColumnMajor;
  static constexpr int factor_pack = 16 / sizeof(FactorB);
  static constexpr int result_pack = 16 / sizeof(Result);

  using Finish = Step<cutlass::multiplies, Result, TwoScales, fusion::Sm90AccFetch>;
  using Storing = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, ByRow*, result_pack,
      Result, ByRow*, result_pack, cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative,
      Finish>::CollectiveOp;
  using Epilogue =
      std::conditional_t<accumulates, typename WithAddingStore<Storing>::Type, Storing>;
  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, FactorA, ByRow*, factor_pack, FactorB,
      ByColumn*, factor_pack, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      Schedule>::CollectiveOp;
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

template <Product product, class Kernel>
__global__ void describe_experts(Problem problem, Table<Kernel> table) {
  for (int expert = threadIdx.x; expert < problem.experts; expert += blockDim.x) {
    const int first = problem.offsets[expert];
    const int rows = problem.offsets[expert + 1] - first;
    const std::int64_t stacked = std::int64_t{expert} * problem.out;
    if constexpr (product == Product::weight_gradient) {
      const std::int64_t start = (std::int64_t{first} / problem.spacing + expert) * problem.spacing;
      table.a.set(expert, problem.a, start, /*transposed=*/true);
      table.b.set(expert, problem.b, start, /*transposed=*/true);
      table.d.set(expert, problem.d, stacked);
    } else {
      table.a.set(expert, problem.a, first);
      table.b.set(expert, problem.b, stacked, product == Product::input_gradient);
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

template <Product product>
const char* launch(const Problem& problem) {
  using Kernel = typename Types<product>::Kernel;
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
  arguments.epilogue.thread.op_0.scalar_ptrs[0] = problem.a.scale;
  arguments.epilogue.thread.op_0.scalar_ptrs[1] = problem.b.scale;
  // Rasterising along N keeps an expert's weights in the cache, however many rows the expert has.
  arguments.scheduler.raster_order = Order::AlongN;
  if (Gemm::get_workspace_size(arguments) > tensor_map_bytes) return "too many thread blocks";

  describe_experts<product><<<1, 256, 0, stream>>>(problem, table);
  void* tensor_maps = static_cast<char*>(problem.scratch) + table_bytes(problem.experts);
  const cutlass::Status status = Gemm().run(arguments, tensor_maps, stream);
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}

}  // namespace weft::grouped
