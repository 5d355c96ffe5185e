// How a kernel tells the user that it takes a slow path.
#pragma once

#include <functional>
#include <string>

#include "kernels/device.h"

namespace weft {

/// Passes each distinct text on once. For the thread that launches kernels.
void warn_once(Device& device, const std::string& text);
/// Until this is called, warnings go to standard error.
void send_warnings_to(Device& device, std::function<void(const std::string& line)> print);

}  // namespace weft
