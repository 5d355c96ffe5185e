// Which vector instructions the CPU's kernels use.
#pragma once

namespace weft {

/// Each set includes those before it. `baseline` is what the compiler assumes of every processor.
enum class CpuVectors { baseline, avx2, avx512 };

/// Returns the widest set that this processor has and that `limit` allows. The limit is the name of
/// a set, or is null or empty.
CpuVectors widest_cpu_vectors(const char* limit);

/// Returns the set in use, which the environment variable WEFT_CPU_VECTORS may limit.
CpuVectors cpu_vectors();

}  // namespace weft
