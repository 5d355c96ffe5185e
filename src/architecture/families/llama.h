// What LLaMA's relatives share with it.
#pragma once

#include <functional>
#include <string_view>

#include "architecture/config.h"
#include "architecture/families/fields.h"

namespace weft::families {

/// Returns a JSON object of the common defaults, overridden by the members in `own`.
std::string llama_defaults(std::string_view own);

ModelConfig read_llama(const Fields& fields);
/// Leaves the heads' sizes, their scale and RoPE to the caller.
ModelConfig read_llama_without_heads(const Fields& fields);

void set_attention_scale(ModelConfig& config, double scale);

/// Chooses layers by their index.
using LayerFilter = std::function<bool(int64_t layer)>;
inline bool every_layer(int64_t /*layer*/) { return true; }

/// Returns whether layer_types gives each layer this type, and not full_attention.
std::vector<bool> layers_of_type(const Fields& fields, const std::string& type, size_t layers);

/// Gives sliding_window to the layers that layer_types names, if the family has that key, or else
/// to those that `slides` accepts. A null window, or the family's switch for it, turns it off.
void add_windows(const Fields& fields, ModelConfig& config, const LayerFilter& slides);

/// The same, for a family that transformers cannot run with a null window.
void add_required_windows(const Fields& fields, ModelConfig& config, const LayerFilter& slides);

void add_qk_norms(ModelConfig& config);

/// Reads RoPE's settings from rope_theta and rope_scaling, as transformers 4 writes them, or from
/// rope_parameters, as transformers 5 does.
RotaryConfig read_rotary(const Fields& fields, int64_t head_size);

/// For a family with `rope_by_layer`: reads the RoPE of the layers that have a window.
void add_local_rotary(const Fields& fields, ModelConfig& config);

/// The factor by which YaRN's mscale_all_dim scales DeepSeek's queries and keys.
double yarn_attention_gain(const Fields& fields);

}  // namespace weft::families
