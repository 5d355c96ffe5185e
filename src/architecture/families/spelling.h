// The ways in which one config.json can be spelt, by people and by versions of transformers.
#pragma once

#include "architecture/families/family.h"

namespace weft::families {

struct Feature {
  const char* key;
  const char* refusal;
};

/// The object-valued options that transformers allows in any family and that weft lacks.
inline constexpr Feature unsupported_objects[] = {
    {"quantization_config", "weft widens only fp8 and mxfp4 weights"},
    {"per_layer_config", "weft has no per-layer settings"},
    {"pruned_heads", "weft has no pruned heads"}};

/// Converts strings such as "16", "1_000" and "True" to numbers and booleans, and 1e4 and 16.0 to
/// integers, also inside lists and objects.
void respell(nlohmann::json& value);

/// Returns `config` without aliases, and with the values that the family reads converted to the
/// types that transformers expects: 1e4, 16.0 and "16" become integers unless the default is a
/// float. Refuses a key in another letter case or with other separators, which transformers would
/// ignore.
nlohmann::json respelt(const nlohmann::json& config, const Family& family);

bool is_filled_object(const nlohmann::json& config, const std::string& key);

/// Moves rope_theta to the top level and the other options to rope_scaling, which is null if
/// nothing is scaled.
/// It uses the family's own names for the top-level keys. With `rope_by_layer`, the settings of the
/// sliding layers stay in rope_parameters unless a top-level key can express them.
void respell_rope(nlohmann::json& config, const Family& family);

/// Where `flatten_rope` leaves the options of the sliding layers.
inline constexpr const char* local_rope_key = "rope_parameters.sliding_attention";

/// For a family with `rope_by_layer`: rewrites `config` so that the main RoPE reads like that of
/// any other family.
void flatten_rope(nlohmann::json& config, const Family& family);

}  // namespace weft::families
