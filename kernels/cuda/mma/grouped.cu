// The grouped GEMM for every GPU from Ampere on. Each of a block's four warps computes 64 x 64
// results with mma.sync. Where two blocks fit an SM, one multiplies while the other stores.
#include "kernels/cuda/architecture.h"
#include "kernels/cuda/mma/tiles.cuh"

// mma.sync has taken fp8 since CUDA 12.4.
#define WEFT_HAS_FP8_MMA (CUDART_VERSION >= 12040)

namespace weft::mma {
namespace {

constexpr int threads = 128;

/// Loads 16 x 16 pairs of bytes from a panel, as one A operand or as two B operands. `strip` counts
/// along M or N, and `slice` along K.
template <bool transposed, bool is_b>
WEFT_MMA_DEVICE void load_fragment(uint32_t (&to)[4], uint32_t panel, int strip, int slice) {
  const int lane = threadIdx.x % 32;
  const int across = 2 * strip + (is_b ? lane / 16 : lane / 8 % 2);
  const int along = 2 * slice + (is_b ? lane / 8 % 2 : lane / 16);
  if constexpr (transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(panel + along * 8 * panel_row_bytes + swizzled(lane % 8, across))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(panel + across * 8 * panel_row_bytes + swizzled(lane % 8, along))
                 : "memory");
  }
}

#define WEFT_MMA(shape_and_types, d)                                                  \
  asm volatile("mma.sync.aligned." shape_and_types                                    \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/// Adds to 16 x 8 sums. fp8 instructions may accumulate in fewer bits than fp32 has, so each of
/// their products is added separately.
template <class K>
WEFT_MMA_DEVICE void multiply_add([[maybe_unused]] float* sums, [[maybe_unused]] const uint32_t* a,
                                  [[maybe_unused]] const uint32_t* b,
                                  [[maybe_unused]] float scale) {
  if constexpr (K::format == Format::bf16) {
    WEFT_MMA("m16n8k16.row.col.f32.bf16.bf16", sums);
  } else if constexpr (K::format == Format::fp16) {
    WEFT_MMA("m16n8k16.row.col.f32.f16.f16", sums);
  } else {
#if __CUDA_ARCH__ >= 890 && WEFT_HAS_FP8_MMA
    float product[4] = {};
    if constexpr (K::product == Product::forward) {
      WEFT_MMA("m16n8k32.row.col.f32.e4m3.e4m3", product);
    } else {
      WEFT_MMA("m16n8k32.row.col.f32.e5m2.e4m3", product);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += scale * product[i];
#endif
  }
}

#undef WEFT_MMA

template <class K>
WEFT_MMA_DEVICE uint32_t rounded_pair(float first, float second) {
  uint32_t bits;
  if constexpr (K::format == Format::fp16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  }
  return bits;
}

/// Writes a warp's results at `row` and `col` of the tile. They pass through a panel, so that each
/// store covers whole lines of memory.
template <class K>
WEFT_MMA_DEVICE void store_rounded(const float (&sums)[4][32], char* panel, const Operand& d,
                                   const Place& place, int row, int col) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int strip = 0; strip < 4; ++strip) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      char* to = panel + swizzled(16 * strip + i % 2 * 8 + lane / 4, i / 2) + lane % 4 * 4;
      *reinterpret_cast<uint32_t*>(to) =
          rounded_pair<K>(sums[strip][2 * i], sums[strip][2 * i + 1]);
    }
  }
  __syncwarp();
  col += lane % 8 * 8;
  if (col >= place.cols) return;
  auto* out = static_cast<std::uint16_t*>(d.data) + (place.row + row) * d.stride + place.col + col;
#pragma unroll
  for (int first = 0; first < panel_edge; first += 4) {
    const int own = first + lane / 8;
    if (row + own < place.rows) {
      *reinterpret_cast<uint4*>(out + own * d.stride) =
          *reinterpret_cast<const uint4*>(panel + swizzled(own, lane % 8));
    }
  }
}

/// `stages` is 2 or 3.
template <class K>
__global__ __launch_bounds__(threads, 2) void multiply_tile(const __grid_constant__ Problem problem,
                                                            int stages) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char panels[];
  const Place place = find_place<K>(problem);
  if (place.rows <= 0) return;
  Feed<K, threads> feed(problem, place);
  if (feed.steps() == 0 && !problem.overwrites) return;

  const auto base = static_cast<uint32_t>(__cvta_generic_to_shared(panels));
  for (int step = 0; step + 1 < stages; ++step) {
    feed.copy_a(step, base + step * stage_bytes);
    feed.copy_b(step, base + step * stage_bytes);
  }
  const int warp = threadIdx.x / 32;
  float sums[4][32] = {};
  uint32_t full = base;
  uint32_t empty = base + (stages - 1) * stage_bytes;
#pragma unroll 1
  for (int step = 0; step < feed.steps(); ++step) {
    const float scale = K::fp8 ? feed.scale(step) : 1;
    if constexpr (K::accumulates) {
      if (step == Sums::prefetch_step(feed.steps())) Sums(problem, place).prefetch<threads>();
    }
    stages == 3 ? wait_for_copies<1>() : wait_for_copies<0>();
    // This also tells that every warp has read the previous step, whose stage is filled next.
    __syncthreads();

    uint32_t a[2][4][4];
    uint32_t b[2][4][4];
    const auto load = [&](int slice) {
#pragma unroll
      for (int strip = 0; strip < 4; ++strip) {
        load_fragment<K::transposed_a, false>(a[slice % 2][strip], full + warp / 2 * panel_bytes,
                                              strip, slice);
        load_fragment<K::transposed_b, true>(b[slice % 2][strip],
                                             full + (2 + warp % 2) * panel_bytes, strip, slice);
      }
    };
    load(0);
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      if (slice == 0) feed.copy_a(step + stages - 1, empty);
      if (slice == 1) feed.copy_b(step + stages - 1, empty);
      if (slice < 3) load(slice + 1);
#pragma unroll
      for (int strip = 0; strip < 4; ++strip) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          multiply_add<K>(sums[strip] + 4 * i, a[slice % 2][strip], b[slice % 2][i / 2] + i % 2 * 2,
                          scale);
        }
      }
    }
    empty = full;
    full = full == base + (stages - 1) * stage_bytes ? base : full + stage_bytes;
  }

  const int row = warp / 2 * panel_edge;
  const int col = warp % 2 * panel_edge;
  if constexpr (K::accumulates) {
    const Sums total(problem, place);
#pragma unroll
    for (int strip = 0; strip < 4; ++strip) total.add(row + 16 * strip, col, sums[strip]);
  } else {
    __syncthreads();
    store_rounded<K>(sums, panels + warp * panel_bytes, problem.d, place, row, col);
  }
#endif
}

/// An A100 has room for two blocks only if each has two stages. An L40S has room for one either
/// way.
int stages_on_this_gpu() {
  int gpu = 0;
  int bytes = 0;
  cudaGetDevice(&gpu);
  cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, gpu);
  const auto blocks = [&](int stages) { return bytes / (stages * stage_bytes + 1024); };
  return blocks(3) < 2 && blocks(2) >= 2 ? 2 : 3;
}

template <Product product, Format format>
const char* launch_kind(const Problem& problem) {
  using K = Kind<product, format>;
  static const int stages = stages_on_this_gpu();
  return launch(multiply_tile<K>, K::blocks(problem), threads, stages * stage_bytes, problem,
                stages);
}

template <Format format>
const char* launch_format(const Problem& problem) {
  switch (problem.product) {
    case Product::forward:
      return launch_kind<Product::forward, format>(problem);
    case Product::input_gradient:
      return launch_kind<Product::input_gradient, format>(problem);
    default:
      return launch_kind<Product::weight_gradient, format>(problem);
  }
}

}  // namespace

bool supports(Format format) {
  static const int architecture = cuda::compiled_architecture();
  return format == Format::fp8 ? WEFT_HAS_FP8_MMA && architecture >= 89 : architecture >= 80;
}

const char* multiply(const Problem& problem) {
  switch (problem.format) {
    case Format::bf16:
      return launch_format<Format::bf16>(problem);
    case Format::fp16:
      return launch_format<Format::fp16>(problem);
    default:
      return launch_format<Format::fp8>(problem);
  }
}

}  // namespace weft::mma
