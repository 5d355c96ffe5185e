// What LLaMA's relatives share with it.
#pragma once

#include <string_view>

#include "architecture/config.h"
#include "architecture/families/fields.h"

namespace weft::families {

/// Returns a JSON object of the common defaults, overridden by the members in `own`.
std::string llama_defaults(std::string_view own);

ModelConfig read_llama(const Fields& fields);

/// Gives every layer sliding_window, unless it is null or the family's switch for it is off.
void add_window(const Fields& fields, ModelConfig& config);

void add_qk_norms(ModelConfig& config);

/// Reads RoPE's settings from rope_theta and rope_scaling, as transformers 4 writes them, or from
/// rope_parameters, as transformers 5 does.
RotaryConfig read_rotary(const Fields& fields, int64_t head_size);

}  // namespace weft::families
