// A config.json that was typed by hand.
#pragma once

#include "model/families/family.h"

namespace weft::families {

/// `config` without aliases, and with the numbers and switches that the family reads spelt as
/// transformers wants them: 1e4, 16.0 and "16" become integers where the default is no real number.
/// Refuses a key in another letter case, in whose place transformers would take the default.
nlohmann::json respelt(const nlohmann::json& config, const Family& family);

}  // namespace weft::families
