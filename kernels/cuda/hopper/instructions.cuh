// Hopper's own instructions, for tiles of 64 16-bit columns. In shared memory a tile's row is 128
// bytes, whose eight 16-byte pieces are swizzled by the row's number.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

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

/// Lets the tensor cores and the copy engine see this thread's writes to shared memory.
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

template <class T>
WEFT_DEVICE uint32_t rounded_pair(float first, float second) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  }
  return bits;
}

/// A thread's share of a group's 64 x 64 fp32 sums. A warp has 16 rows.
struct Sums {
  static constexpr int count = 32;
  float values[count];

  WEFT_DEVICE static int row(int thread, int i) {
    return thread / warp_size * 16 + thread % warp_size / 4 + i / 2 % 2 * 8;
  }
  WEFT_DEVICE static int col(int thread, int i) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }

  /// Keeps the compiler from moving a use across the start or the end of a product.
  WEFT_DEVICE void pin() {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
  }
};

/// A thread's share of a 64 x 64 left factor, in the order of Sums: four squares of 16 columns.
struct Factor {
  static constexpr int squares = 4;
  uint32_t pairs[Sums::count / 2];

  template <class T>
  WEFT_DEVICE void round_from(const Sums& sums, float scale = 1) {
#pragma unroll
    for (int i = 0; i < Sums::count / 2; ++i) {
      pairs[i] = rounded_pair<T>(scale * sums.values[2 * i], scale * sums.values[2 * i + 1]);
    }
  }

  WEFT_DEVICE void load(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < squares; ++i) {
      uint32_t* to = pairs + 4 * i;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(address_of(&tile) + square_offset(i))
                   : "memory");
    }
  }

  WEFT_DEVICE void load_transposed(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < squares; ++i) {
      uint32_t* to = pairs + 4 * i;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(address_of(&tile) + transposed_offset(i))
                   : "memory");
    }
  }

  WEFT_DEVICE void store(Tile& tile) const {
#pragma unroll
    for (int i = 0; i < squares; ++i) {
      const uint32_t* from = pairs + 4 * i;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       address_of(&tile) + square_offset(i)),
                   "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                   : "memory");
    }
  }

  WEFT_DEVICE void store_transposed(Tile& tile) const {
#pragma unroll
    for (int i = 0; i < squares; ++i) {
      const uint32_t* from = pairs + 4 * i;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       address_of(&tile) + transposed_offset(i)),
                   "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                   : "memory");
    }
  }

  WEFT_DEVICE void pin() {
#pragma unroll
    for (uint32_t& pair : pairs) asm volatile("" : "+r"(pair)::"memory");
  }

 private:
  WEFT_DEVICE static int square_offset(int square) {
    const int lane = threadIdx.x % warp_size;
    return piece_offset(threadIdx.x % group_size / warp_size * 16 + lane % 16,
                        2 * square + lane / 16);
  }

  WEFT_DEVICE static int transposed_offset(int square) {
    const int lane = threadIdx.x % warp_size;
    return piece_offset(16 * square + lane / 16 * 8 + lane % 8,
                        threadIdx.x % group_size / warp_size * 2 + lane / 8 % 2);
  }
};

/// Whether a product takes its right factor as the tile lies, or transposed.
enum class Right { plain, transposed };

#define WEFT_EIGHT(i)                                                                         \
  "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3]), "+f"(s[i + 4]), "+f"(s[i + 5]), \
      "+f"(s[i + 6]), "+f"(s[i + 7])
#define WEFT_WGMMA(type)                                                              \
  asm volatile(                                                                       \
      "{\n.reg .pred adds;\nsetp.ne.b32 adds, %37, 0;\n"                              \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                     \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, " \
      "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "  \
      "{%32, %33, %34, %35}, %36, adds, 1, 1, %38;\n}"                                \
      : WEFT_EIGHT(0), WEFT_EIGHT(8), WEFT_EIGHT(16), WEFT_EIGHT(24)                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{adds || i > 0}),  \
        "n"(int{right == Right::plain}))

/// start_product, for sums that an earlier product may still be adding to.
template <class T, Right right>
WEFT_DEVICE void continue_product(Sums& sums, Factor& left, const Tile& tile, bool adds = true) {
  // The 128-byte swizzle, with 1,024 bytes from eight rows to the next, in units of 16.
  constexpr uint64_t layout = uint64_t{1} << 62 | uint64_t{64} << 32 | uint64_t{64} << 16;
  constexpr int step = (right == Right::plain ? 16 * row_bytes : 32) / 16;
  const uint64_t first = layout | address_of(&tile) / 16;
  left.pin();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  float* s = sums.values;
#pragma unroll
  for (int i = 0; i < Factor::squares; ++i) {
    const uint32_t* a = left.pairs + 4 * i;
    const uint64_t b = first + i * step;
    if constexpr (std::is_same_v<T, __half>) {
      WEFT_WGMMA("f16");
    } else {
      WEFT_WGMMA("bf16");
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

#undef WEFT_WGMMA
#undef WEFT_EIGHT

/// Starts sums = left right, or += if it `adds`, in a whole group. All three must stay untouched
/// until it has ended.
template <class T, Right right>
WEFT_DEVICE void start_product(Sums& sums, Factor& left, const Tile& tile, bool adds) {
  sums.pin();
  continue_product<T, right>(sums, left, tile, adds);
}

/// Waits until only the last `Pending` products are under way. `ended` are the earlier ones' sums.
template <int Pending, class... Ended>
WEFT_DEVICE void wait_for_products(Ended&... ended) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (ended.pin(), ...);
}

}  // namespace weft::hopper
