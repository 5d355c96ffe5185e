#pragma once

namespace weft::cuda {

/// Refuses, with the cause, if this machine has no NVIDIA driver.
void require_driver();

}  // namespace weft::cuda
