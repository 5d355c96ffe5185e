// Hopper's barriers and copy engine, for tiles of 64 16-bit columns. In shared memory a tile's row
// is 128 bytes, whose eight 16-byte pieces are swizzled by the row's number.
#pragma once

#include <cuda.h>

#include <cstdint>

#define WEFT_DEVICE __device__ __forceinline__

namespace weft::hopper {

using std::int64_t;
using std::uint32_t;
using std::uint64_t;

constexpr int warp_size = 32;
constexpr int group_size = 128;  ///< The four warps that multiply together.
constexpr int tile_edge = 64;
constexpr int row_bytes = 128;
constexpr int tile_bytes = tile_edge * row_bytes;

struct alignas(1024) Tile {
  unsigned char bytes[tile_bytes];
};

WEFT_DEVICE uint32_t address_of(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

WEFT_DEVICE int piece_offset(int row, int piece) {
  return row * row_bytes + ((piece ^ (row & 7)) << 4);
}

/// Completes a phase after its number of arrivals, and all the bytes that they announced.
class Barrier {
 public:
  WEFT_DEVICE void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  WEFT_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  WEFT_DEVICE void arrive_for_warp() {
    __syncwarp();
    if (threadIdx.x % warp_size == 0) arrive();
  }

  WEFT_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Waits for the phase of this parity. At the start, an odd one counts as complete.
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

/// Slots that one side fills and the other empties, in turn. Each side counts its own turns.
template <class Slot, int Count>
struct Ring {
  Slot slots[Count];
  Barrier filled[Count];
  Barrier emptied[Count];

  WEFT_DEVICE void start(int fillers, int emptiers) {
    for (int i = 0; i < Count; ++i) {
      filled[i].start(fillers);
      emptied[i].start(emptiers);
    }
  }

  WEFT_DEVICE Slot& wait_until_empty(uint32_t turn) {
    emptied[turn % Count].wait((turn / Count + 1) % 2);
    return slots[turn % Count];
  }

  WEFT_DEVICE Slot& wait_until_full(uint32_t turn) {
    filled[turn % Count].wait(turn / Count % 2);
    return slots[turn % Count];
  }

  WEFT_DEVICE Barrier& full(uint32_t turn) { return filled[turn % Count]; }
  WEFT_DEVICE Barrier& empty(uint32_t turn) { return emptied[turn % Count]; }
};

WEFT_DEVICE void start_loading(Tile& to, const CUtensorMap& matrix, int row, int col,
                               Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(address_of(&to)),
      "l"(&matrix), "r"(col), "r"(row), "r"(done.address())
      : "memory");
}

template <class Value>
WEFT_DEVICE void start_loading(Value& to, const Value* from, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(address_of(&to)),
      "l"(from), "n"(sizeof(Value)), "r"(done.address())
      : "memory");
}

/// Starts to add floats from shared memory to those at `to`.
template <class Floats>
WEFT_DEVICE void start_adding(Floats& to, const Floats& from) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(&to),
      "r"(address_of(&from)), "n"(sizeof(Floats))
      : "memory");
}

/// Waits until this thread's additions have read their terms.
WEFT_DEVICE void wait_for_additions() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// Puts this thread's reads and writes of shared memory before those of the tensor cores and the
/// copy engine.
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

}  // namespace weft::hopper
