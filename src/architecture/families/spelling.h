// The ways in which one config.json can be spelt, by people and by versions of transformers.
#pragma once

#include "architecture/families/family.h"

namespace weft::families {

struct Feature {
  const char* key;
  const char* refusal;
};

/// What transformers lets any family ask for with an object, and weft lacks.
inline constexpr Feature unsupported_objects[] = {
    {"quantization_config", "weft trains only unquantised weights"},
    {"per_layer_config", "weft has no per-layer settings"},
    {"pruned_heads", "weft has no pruned heads"}};

/// Makes numbers and switches of "16", "1_000" and "True", and integers of 1e4 and 16.0, also
/// within lists and objects.
void respell(nlohmann::json& value);

/// `config` without aliases, and with the numbers and switches that the family reads spelt as
/// transformers wants them: 1e4, 16.0 and "16" become integers where the default is no real number.
/// Refuses a key in another letter case or with other separators, which transformers would ignore.
nlohmann::json respelt(const nlohmann::json& config, const Family& family);

bool is_filled_object(const nlohmann::json& config, const std::string& key);

/// Leaves rope_theta at the top and the rest in rope_scaling, which is null if nothing is scaled.
void respell_rope(nlohmann::json& config);

}  // namespace weft::families
