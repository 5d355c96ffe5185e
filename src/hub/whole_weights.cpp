#include "hub/whole_weights.h"

#include <nlohmann/json.hpp>

#include "data/json_file.h"
#include "model/families/families.h"

namespace weft {

StrictWeights whole_weights(const ModelFiles& model, const ModelConfig& config) {
  try {
    return {*model.weights, config, model.origin.string()};
  } catch (const Error& error) {
    // A class of any name passes if its tensors fit, so the name is only an explanation.
    const nlohmann::json named = parse_json(model.config, "config.json");
    nlohmann::json known = named;
    set_task(known, model_config(named).task);
    if (error.code() != ExitCode::bad_input || !differ_in_head(named, known)) throw;
    refuse(
        "{} config.json names {:.80}, whose head weft lacks. weft train can put another in its "
        "place: set model.task.",
        error.what(), named.at("architectures").front().dump());
  }
}

}  // namespace weft
