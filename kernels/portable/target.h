// Defines the back end for which a file is compiled. A kernel is a struct whose WEFT_INLINE members
// run on that back end. Most code that differs between back ends is in number.h, pack.h, math.h,
// team.h, long_rows.h, fp8_number.h, fp8_scale.h and the launch headers.
#pragma once

#include <type_traits>

#include "base/counts.h"

#ifdef __CUDACC__
#define WEFT_INLINE __device__ __forceinline__
#define WEFT_UNROLL _Pragma("unroll")
#define WEFT_SIMD _Pragma("unroll")
#else
// This is not always_inline, because GCC stops flattening (see host_loop.h) at such functions.
#define WEFT_INLINE inline
#define WEFT_UNROLL
#define WEFT_SIMD _Pragma("omp simd")
#endif

namespace weft::portable {

#ifdef __CUDACC__
constexpr bool on_gpu = true;
#else
constexpr bool on_gpu = false;
#endif

/// Tells a kernel how many neighbouring elements to handle at once.
template <int W>
using Width = std::integral_constant<int, W>;

/// The number of elements in a full pack: 16 bytes on a GPU, or the widest float vector on a CPU.
template <class T>
constexpr int wide = on_gpu ? static_cast<int>(16 / sizeof(T)) : 16;

/// Divides by multiplying with a reciprocal, because a 64-bit division costs more than all the
/// other work of most kernels. The result is exact while dividend * divisor is below 2^63.
class Divider {
 public:
  struct Result {
    int64_t quotient;
    int64_t remainder;
  };

  explicit Divider(int64_t divisor)
      : divisor_(divisor), reciprocal_(~uint64_t{0} / static_cast<uint64_t>(divisor)) {}

  WEFT_INLINE Result operator()(int64_t dividend) const {
    const auto next = static_cast<uint64_t>(dividend) + 1;
#ifdef __CUDACC__
    const auto quotient = static_cast<int64_t>(__umul64hi(next, reciprocal_));
#else
    const auto quotient = static_cast<int64_t>(__uint128_t{next} * reciprocal_ >> 64);
#endif
    return {quotient, dividend - quotient * divisor_};
  }

 private:
  int64_t divisor_;
  uint64_t reciprocal_;
};

}  // namespace weft::portable
