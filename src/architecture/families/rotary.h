#pragma once

#include "architecture/config.h"
#include "architecture/families/fields.h"

namespace weft::families {

/// Reads rope_theta with rope_scaling, as transformers 4 writes them, or rope_parameters, as 5
/// does.
RotaryConfig read_rotary(const Fields& fields, int64_t head_size);

}  // namespace weft::families
