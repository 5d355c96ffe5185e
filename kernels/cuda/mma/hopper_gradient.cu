// The experts' weight gradient in fp8 with wgmma, for experts with few rows. Such a product is
// bound by reading and writing its fp32 sums, so this kernel takes two micro-batches at once, and
// fetches the sums into L2 while it still multiplies. Each of a block's two warpgroups computes 64
// x 128 results, and two blocks share an SM.
#include "kernels/cuda/hopper/products.cuh"
#include "kernels/cuda/mma/tiles.cuh"

namespace weft::mma {
namespace {

using hopper::Accumulator;
using hopper::Tile;
using K = Kind<Product::weight_gradient, Format::fp8>;

constexpr int threads = 2 * hopper::group_size;
constexpr int stages = 3;
static_assert(sizeof(Tile) == panel_bytes);

/// Starts sums = a b^T, for one step's E5M2 and E4M3 panels.
WEFT_DEVICE void multiply_fp8(Accumulator& sums, const Tile& a, const Tile& b) {
#pragma unroll
  for (int slice = 0; slice < 4; ++slice) {
    asm volatile(
        "{\n.reg .pred adds;\nsetp.ne.b32 adds, %34, 0;\n"
        "wgmma.mma_async.sync.aligned.m64n64k32.f32.e5m2.e4m3"
        " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "
        "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, %32, %33, adds, 1, 1;\n}"
        : WEFT_THIRTY_TWO(sums.values, 0)
        : "l"(hopper::Plain{a}.descriptor(slice, /*down=*/false)),
          "l"(hopper::Transposed{b}.descriptor(slice, /*down=*/false)), "r"(slice));
  }
}

__global__ __launch_bounds__(threads, 2) void add_tile(const __grid_constant__ Problem problem) {
  extern __shared__ char unaligned[];
  const Place place = find_place<K>(problem);
  if (place.rows <= 0) return;
  Feed<K, threads> feed(problem, place);
  if (feed.steps() == 0 && !problem.overwrites) return;

  const auto* tiles = reinterpret_cast<const Tile*>(
      unaligned + (0 - hopper::address_of(unaligned)) % alignof(Tile));
  const auto copy = [&](int step, int stage) {
    feed.copy_a(step, hopper::address_of(tiles + 4 * stage));
    feed.copy_b(step, hopper::address_of(tiles + 4 * stage));
  };
  copy(0, 0);
  copy(1, 1);
  // The shuffle tells the compiler that the warp agrees, as wgmma's descriptors need.
  const int group = __shfl_sync(~0U, threadIdx.x / hopper::group_size, 0);
  Accumulator sums[2] = {};
  int full = 0;
  int empty = stages - 1;
#pragma unroll 1
  for (int step = 0; step < feed.steps(); ++step) {
    if (step == Sums::prefetch_step(feed.steps())) Sums(problem, place).prefetch<threads>();
    wait_for_copies<stages - 2>();
    hopper::publish_shared();
    // This also tells that both warpgroups have finished the previous step, whose stage is filled
    // next.
    __syncthreads();

    const Tile& a = tiles[4 * full + group];
    const Tile* b = tiles + 4 * full + 2;
    // fp8 instructions accumulate in fewer bits than fp32 has, so each step is added separately.
    copy(step + stages - 1, empty);
    const float scale = feed.scale(step);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Accumulator product = {};
      hopper::begin_products(product);
      multiply_fp8(product, a, b[half]);
      hopper::close_products();
      hopper::wait_for_products<0>(product);
#pragma unroll
      for (int i = 0; i < Accumulator::count; ++i) {
        sums[half].values[i] += scale * product.values[i];
      }
    }
    empty = full;
    full = full + 1 == stages ? 0 : full + 1;
  }

  const Sums total(problem, place);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    total.add(threadIdx.x / hopper::warp_size * 16, half * panel_edge, sums[half].values);
  }
}

}  // namespace

const char* multiply_on_hopper(const Problem& problem) {
  return launch(add_tile, K::blocks(problem), threads, stages * stage_bytes + alignof(Tile),
                problem);
}

}  // namespace weft::mma
