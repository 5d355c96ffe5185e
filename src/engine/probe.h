// A small, fixed computation whose result shows whether a device computes correctly.
#pragma once

#include <string>

#include "kernels/device.h"

namespace weft {

struct ProbeResult {
  /// Whether a product of whole numbers, which every sound device computes exactly, was right.
  bool is_exact = true;
  /// A checksum of that product, and of a norm and an activation of it. It is equal on sound
  /// devices of one kind.
  uint32_t checksum = 0;
};

/// Returns the side of the largest useful probe that fits in the memory that steps have reserved
/// and that is now free.
int64_t probe_side(Device& device);

/// Runs deterministic, untuned kernels on inputs that follow from `seed`, and waits for them.
ProbeResult run_probe(Device& device, DType dtype, int64_t side, uint64_t seed);

/// Returns a text that is equal for devices that round alike.
std::string device_kind(const Device& device);

}  // namespace weft
