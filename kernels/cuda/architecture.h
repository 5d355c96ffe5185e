// Which of the build's GPU architectures the current GPU runs.
#pragma once

namespace weft::cuda {

/// Returns the compute capability, times 10, for which the code that the current GPU runs was
/// compiled. It is 0 if the build has no code for this GPU.
int compiled_architecture();

}  // namespace weft::cuda
