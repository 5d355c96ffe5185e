// This kernel does not use Kokkos, because it runs on other streams than the compute stream.
#include "kernels/stand_in.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <thread>

#include "kernels/device.h"
#include "kernels/portable/target.h"

#ifdef __CUDACC__
#include "kernels/cuda_check.h"
#endif

namespace weft::kernels {
namespace {

/// A Move as the kernel sees it. Noise has random bits where `mask` is set, and `base` elsewhere.
struct ByteMove {
  const uint8_t* from;
  uint8_t* to;
  int64_t bytes;
  uint32_t mask;
  uint32_t base;

  WEFT_INLINE uint32_t noise(int64_t word) const {
    uint32_t bits = static_cast<uint32_t>(word + bytes) * 0x9e3779b1U;
    bits = (bits ^ (bits >> 15)) * 0x85ebca6bU;
    return ((bits ^ (bits >> 13)) & mask) | base;
  }

  WEFT_INLINE uint8_t byte_at(int64_t index) const {
    if (from != nullptr) return from[index];
    return static_cast<uint8_t>(noise(index / 4) >> (8 * (index % 4)));
  }
};

ByteMove bytes_of(const Move& move) {
  expect(move.to.contiguous() &&
             (!move.from || (move.from.contiguous() && move.from.bytes() == move.to.bytes())),
         "a move between contiguous tensors of one size");
  // The sign, the mantissa and the two lowest bits of the exponent are random. Both tables are in
  // the order of DType.
  constexpr uint32_t masks[] = {0x81ffffff, 0x81ff81ff, 0x8fff8fff, 0,
                                0,          0,          0x9f9f9f9f, 0x8f8f8f8f};
  constexpr uint32_t bases[] = {0x3e000000, 0x3e003e00, 0x30003000, 0,
                                0,          0,          0x20202020, 0x30303030};
  const int type = static_cast<int>(move.to.dtype);
  return {move.from.as<uint8_t>(), move.to.as<uint8_t>(), move.to.bytes(), masks[type],
          bases[type]};
}

#ifdef __CUDACC__

constexpr int stand_in_threads = 512;
constexpr int most_moves = 120;  // A kernel's parameters may take 4 KiB.

struct MoveList {
  ByteMove moves[most_moves];
  int count;
  uint64_t nanoseconds;
};

WEFT_INLINE uint64_t global_nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

WEFT_INLINE void run_move(const ByteMove& move, int64_t thread, int64_t threads) {
  constexpr int in_flight = 4;
  const auto* from = reinterpret_cast<const uint4*>(move.from);
  auto* to = reinterpret_cast<uint4*>(move.to);
  const bool is_aligned =
      (reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to)) % 16 == 0;
  const int64_t packs = is_aligned ? move.bytes / 16 : 0;
  for (int64_t first = thread; first < packs; first += in_flight * threads) {
    uint4 values[in_flight] = {};
    WEFT_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      const int64_t pack = first + i * threads;
      if (from == nullptr) {
        values[i] = make_uint4(move.noise(4 * pack), move.noise(4 * pack + 1),
                               move.noise(4 * pack + 2), move.noise(4 * pack + 3));
      } else if (pack < packs) {
        values[i] = from[pack];
      }
    }
    WEFT_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      if (first + i * threads < packs) to[first + i * threads] = values[i];
    }
  }
  for (int64_t index = 16 * packs + thread; index < move.bytes; index += threads) {
    move.to[index] = move.byte_at(index);
  }
}

/// Each block counts the time from its own start, as a channel of NCCL that starts late ends late.
/// Blocks are dealt to the moves in turn, so that many small moves keep them all busy.
__global__ void __launch_bounds__(stand_in_threads)
    move_and_wait(const __grid_constant__ MoveList list) {
  const uint64_t start = global_nanoseconds();
  const int blocks = static_cast<int>(gridDim.x);
  for (int index = 0; index < list.count; ++index) {
    const ByteMove move = list.moves[index];
    const int64_t block = (static_cast<int>(blockIdx.x) + index) % blocks;
    run_move(move, block * stand_in_threads + threadIdx.x, int64_t{blocks} * stand_in_threads);
  }
  while (threadIdx.x == 0 && global_nanoseconds() - start < list.nanoseconds) __nanosleep(200);
}

int attribute_of_gpu(cudaDeviceAttr name) {
  int gpu = 0;
  int value = 0;
  cuda::check(cudaGetDevice(&gpu), "name the GPU");
  cuda::check(cudaDeviceGetAttribute(&value, name, gpu), "describe the GPU");
  return value;
}

/// A block that takes all of an SM's shared memory shares the SM with no other block.
int allow_all_shared_memory() {
  const int bytes = attribute_of_gpu(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  cuda::check(
      cudaFuncSetAttribute(move_and_wait, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
      "give a kernel its shared memory");
  return bytes;
}

void start(Stream& stream, const std::vector<ByteMove>& moves, const StandIn& call) {
  constexpr int spread_blocks = 256;
  static const int all_shared_bytes = allow_all_shared_memory();
  const bool holds = call.multiprocessors > 0;
  const int blocks = holds ? call.multiprocessors : spread_blocks;
  // weft has NCCL start its blocks in pairs, where the GPU has clusters.
  static const bool has_clusters = attribute_of_gpu(cudaDevAttrClusterLaunch) != 0;
  std::array<cudaLaunchAttribute, 2> in_pairs{};
  in_pairs[0].id = cudaLaunchAttributeClusterDimension;
  in_pairs[0].val.clusterDim = {2, 1, 1};
  in_pairs[1].id = cudaLaunchAttributeClusterSchedulingPolicyPreference;
  in_pairs[1].val.clusterSchedulingPolicyPreference = cudaClusterSchedulingPolicySpread;
  cudaLaunchConfig_t config{};
  config.gridDim = blocks;
  config.blockDim = stand_in_threads;
  config.dynamicSmemBytes = holds ? all_shared_bytes : 0;
  config.stream = static_cast<cudaStream_t>(stream.native());
  config.attrs = in_pairs.data();
  config.numAttrs = holds && has_clusters && blocks % 2 == 0 ? in_pairs.size() : 0;
  const auto total = static_cast<int64_t>(moves.size());
  for (int64_t first = 0; first < total; first += most_moves) {
    MoveList list{};
    list.count = static_cast<int>(std::min<int64_t>(total - first, most_moves));
    list.nanoseconds =
        static_cast<uint64_t>(1e9 * call.seconds * list.count / static_cast<double>(total));
    std::copy_n(moves.begin() + first, list.count, list.moves);
    cuda::check(cudaLaunchKernelEx(&config, move_and_wait, list), "launch a collective's stand-in");
  }
}

#else

void start(Stream& stream, const std::vector<ByteMove>& moves, const StandIn& call) {
  stream.enqueue([moves, seconds = std::chrono::duration<double>(call.seconds)] {
    const auto end = std::chrono::steady_clock::now() + seconds;
    for (const ByteMove& move : moves) {
      if (move.from != nullptr) {
        std::memmove(move.to, move.from, move.bytes);
        continue;
      }
      for (int64_t index = 0; index < move.bytes; ++index) move.to[index] = move.byte_at(index);
    }
    std::this_thread::sleep_until(end);
  });
}

#endif

}  // namespace

void stand_in(Stream& stream, const StandIn& call) {
  if (call.moves.empty()) return;
  std::vector<ByteMove> moves;
  moves.reserve(call.moves.size());
  Cost cost;
  for (const Move& move : call.moves) {
    moves.push_back(bytes_of(move));
    cost.bytes += move.from.bytes() + move.to.bytes();
  }
  const Launch launch(stream, "stand_in", cost);
  if (!launch.dry()) start(stream, moves, call);
}

}  // namespace weft::kernels
