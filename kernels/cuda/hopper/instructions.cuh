// Wrappers for Hopper's mbarriers and its Tensor Memory Accelerator (TMA).
//
// All kernels in this folder work on tiles of 64 x 64 16-bit elements. In shared memory, a tile has
// the 128-byte swizzle: each row is 128 bytes, whose eight 16-byte chunks are permuted by the row's
// index. An attention head is one or two tiles wide, and each 64 of its columns are called a strip.
#pragma once

#include <cuda.h>

#include <cstdint>

#define WEFT_DEVICE __device__ __forceinline__

namespace weft::hopper {

using std::int64_t;
using std::uint32_t;
using std::uint64_t;

constexpr int warp_size = 32;
constexpr int group_size =
    128;  ///< The threads of a warpgroup: four warps that run wgmma together.
constexpr int tile_edge = 64;
constexpr int row_bytes = 128;
constexpr int tile_bytes = tile_edge * row_bytes;

struct alignas(1024) Tile {
  unsigned char bytes[tile_bytes];
};

WEFT_DEVICE uint32_t address_of(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

/// Returns the byte offset of a row's 16-byte chunk within a swizzled tile.
WEFT_DEVICE int chunk_offset(int row, int chunk) {
  return row * row_bytes + ((chunk ^ (row & 7)) << 4);
}

/// Returns true in one lane of the warp, always the same one. All lanes must call it.
WEFT_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected != 0;
}

/// An mbarrier. A phase completes once the set number of arrivals has happened and TMA has
/// delivered all the bytes that they announced.
class Barrier {
 public:
  WEFT_DEVICE void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  WEFT_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  WEFT_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Waits for the phase with this parity. On a new barrier, parity 1 counts as complete.
  WEFT_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{\n.reg .pred done;\nagain: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  WEFT_DEVICE uint32_t address() const { return address_of(&state_); }

 private:
  uint64_t state_;
};

/// The barriers of a producer-consumer pipeline with `Count` slots, which are used round-robin.
/// Each side counts its own turns, and the waits return the index of that turn's slot.
///
/// In attention, every thread that uses a slot arrives itself. One arrival for each warp is about
/// 1% faster, but compute-sanitizer's racecheck then reports hazards for the other lanes.
template <int Count>
struct Ring {
  Barrier filled[Count];
  Barrier emptied[Count];

  /// Sets how many arrivals make a slot full, and how many make it empty again.
  WEFT_DEVICE void start(int producers, int consumers) {
    for (int i = 0; i < Count; ++i) {
      filled[i].start(producers);
      emptied[i].start(consumers);
    }
  }

  WEFT_DEVICE uint32_t wait_until_empty(uint32_t turn) {
    emptied[turn % Count].wait((turn / Count + 1) % 2);
    return turn % Count;
  }

  WEFT_DEVICE uint32_t wait_until_full(uint32_t turn) {
    filled[turn % Count].wait(turn / Count % 2);
    return turn % Count;
  }

  WEFT_DEVICE Barrier& full(uint32_t turn) { return filled[turn % Count]; }
  WEFT_DEVICE Barrier& empty(uint32_t turn) { return emptied[turn % Count]; }
};

/// Makes the first `Groups` warpgroups of a block pass a point in rotation, as FlashAttention-3's
/// ping-pong schedule does. It uses the named barriers 1 to `Groups`.
template <int Groups>
struct Rotation {
  int group;

  /// Gives warpgroup 0 the first turn. Each warpgroup calls this once.
  WEFT_DEVICE void start() const {
    if (group == Groups - 1) pass_on();
  }

  WEFT_DEVICE void wait() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(2 * group_size) : "memory");
  }

  WEFT_DEVICE void pass_on() const {
    const int next = group == Groups - 1 ? 0 : group + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * group_size) : "memory");
  }
};

/// Starts a TMA load of the tile whose first element is at `row` and `col`.
WEFT_DEVICE void start_loading(Tile& to, const CUtensorMap& matrix, int row, int col,
                               Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(address_of(&to)),
      "l"(&matrix), "r"(col), "r"(row), "r"(done.address())
      : "memory");
}

/// Starts a TMA load of one contiguous object.
template <class Value>
WEFT_DEVICE void start_loading(Value& to, const Value* from, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(address_of(&to)),
      "l"(from), "n"(sizeof(Value)), "r"(done.address())
      : "memory");
}

/// Starts a TMA reduction, which adds floats in shared memory to those in global memory.
template <class Floats>
WEFT_DEVICE void start_adding(Floats& to, const Floats& from) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(&to),
      "r"(address_of(&from)), "n"(sizeof(Floats))
      : "memory");
}

/// Waits until all but the last `Pending` of this thread's TMA reductions and stores have read
/// their source.
template <int Pending>
WEFT_DEVICE void wait_for_additions() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

/// Stores `value` once all but the last `Pending` of this thread's TMA reductions are in memory.
template <int Pending>
WEFT_DEVICE void signal_after_additions(int& flag, int value) {
  asm volatile(
      "cp.async.bulk.wait_group %2;\nfence.proxy.async.global;\n"
      "st.release.gpu.global.s32 [%0], %1;" ::"l"(&flag),
      "r"(value), "n"(Pending)
      : "memory");
}

/// Waits until another block has stored `value`, so that later TMA reductions follow its own.
WEFT_DEVICE void wait_for_signal(const int& flag, int value) {
  for (int seen = value - 1; seen != value;) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(&flag) : "memory");
  }
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

/// Atomically adds four floats to global memory, without waiting for the result.
WEFT_DEVICE void add_atomically(float4& to, const float* terms) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&to), "f"(terms[0]),
               "f"(terms[1]), "f"(terms[2]), "f"(terms[3]));
}

/// Orders this thread's reads and writes of shared memory before later ones by wgmma and TMA.
WEFT_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int Count>
WEFT_DEVICE void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
WEFT_DEVICE void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

WEFT_DEVICE float power_of_two(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// These list consecutive sums, from s[i] on, as operands that an asm statement updates.
#define WEFT_EIGHT(s, i)                                                                      \
  "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3]), "+f"(s[i + 4]), "+f"(s[i + 5]), \
      "+f"(s[i + 6]), "+f"(s[i + 7])
#define WEFT_THIRTY_TWO(s, i) \
  WEFT_EIGHT(s, i), WEFT_EIGHT(s, i + 8), WEFT_EIGHT(s, i + 16), WEFT_EIGHT(s, i + 24)

constexpr const char* refused_matrix = "the driver cannot make a TMA descriptor for a matrix";

inline const char* last_fault() {
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace weft::hopper
