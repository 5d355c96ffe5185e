// The host memory that values pass through on their way to disk.
#pragma once

#include <functional>
#include <vector>

#include "memory/named_tensor.h"

namespace weft::checkpoint {

int64_t snapshot_values(const std::vector<Segment>& segments);
/// Copies all segments into `buffer`, one row of snapshot_values(), and returns the copies.
std::vector<Segment> take_snapshot(Device& device, const std::vector<Segment>& segments,
                                   const Tensor& buffer);

/// At most 4 MiB, whatever the model.
int64_t streaming_values(const std::vector<Segment>& segments);
/// Hands all values to `consume` in host memory, those of the device piece by piece in `buffer`.
void stream_through(Device& device, const std::vector<Segment>& segments, const Tensor& buffer,
                    const std::function<void(const Segment&)>& consume);

}  // namespace weft::checkpoint
