#pragma once

#include "architecture/config.h"
#include "architecture/families/fields.h"

namespace weft::families {

/// Reads RoPE's settings from rope_theta and rope_scaling, as transformers 4 writes them, or from
/// rope_parameters, as transformers 5 does.
RotaryConfig read_rotary(const Fields& fields, int64_t head_size);

}  // namespace weft::families
