#include "hub/whole_weights.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "architecture/families/families.h"
#include "hub/tensor_matching.h"
#include "io/json_file.h"

namespace weft {
namespace {

bool names_unknown_head(const ModelFiles& model) {
  const nlohmann::json named = parse_json(model.config, "config.json");
  nlohmann::json known = named;
  set_task(known, model_config(named).task);
  return differ_in_head(named, known);
}

}  // namespace

nlohmann::json config_of_weights(const ModelFiles& model) {
  if (!model.weights) {
    refuse("{} is a config without weights. Name a model's folder, a checkpoint or a run.",
           model.origin.string());
  }
  nlohmann::json config = parse_json(model.config, "config.json");
  const ModelConfig shape = model_config(config);
  const bool has_classifier = std::ranges::any_of(
      model.weights->tensors(),
      [&](const NamedTensor& tensor) { return is_in_module(tensor.name, shape.names.classifier); });
  if (shape.bidirectional) {
    // A bare BertModel has a pooler, for which only a classifier has a place.
    if (!has_top_prefix(*model.weights, shape)) set_task(config, ModelTask::classify);
  } else if (shape.task == ModelTask::classify && !has_classifier) {
    set_task(config, ModelTask::causal);
  }
  return config;
}

StrictWeights whole_weights(const ModelFiles& model, const ModelConfig& config) {
  try {
    StrictWeights weights(*model.weights, config, model.origin.string());
    if (weights.absent().empty() || !names_unknown_head(model)) return weights;
    refuse("{} lacks {}.", model.origin.string(), weights.absent().front());
  } catch (const Error& error) {
    // A class of any name passes if its tensors fit, so the name is only an explanation.
    if (error.code() != ExitCode::bad_input || !names_unknown_head(model)) throw;
    refuse(
        "{} config.json names {:.80}, whose head weft lacks. weft train can put another in its "
        "place: set model.task.",
        error.what(), parse_json(model.config, "config.json").at("architectures").front().dump());
  }
}

}  // namespace weft
