#include "kernels/cpu_vectors.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "base/error.h"

namespace weft {
namespace {

CpuVectors processors_vectors() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    return CpuVectors::avx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return CpuVectors::avx2;
#endif
  return CpuVectors::baseline;
}

}  // namespace

CpuVectors widest_cpu_vectors(const char* limit) {
  if (limit == nullptr || *limit == '\0') return processors_vectors();
  constexpr std::array<std::string_view, 3> names{"baseline", "avx2", "avx512"};
  const auto* name = std::ranges::find(names, std::string_view(limit));
  if (name == names.end()) {
    refuse("WEFT_CPU_VECTORS must be baseline, avx2 or avx512. Correct or unset it");
  }
  return std::min(processors_vectors(), static_cast<CpuVectors>(name - names.begin()));
}

CpuVectors cpu_vectors() {
  static const CpuVectors vectors = widest_cpu_vectors(std::getenv("WEFT_CPU_VECTORS"));
  return vectors;
}

}  // namespace weft
