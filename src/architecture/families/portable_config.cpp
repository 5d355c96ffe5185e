// The config.json of an export.
#include <nlohmann/json.hpp>

#include "architecture/families/families.h"
#include "architecture/families/spelling.h"

namespace weft {
namespace {

using nlohmann::json;

void spell_out_rope(json& portable, const families::Family& family) {
  families::respell_rope(portable);
  json all = families::defaults_of(family);
  all.update(portable);
  portable["rope_theta"] = all["rope_theta"].get<double>();
  json& options = portable["rope_scaling"];
  if (options.is_null()) return;

  // transformers 4 neither fills in missing options nor accepts integers for these.
  const std::string original = "original_max_position_embeddings";
  if (options["rope_type"] == "llama3" || options["rope_type"] == "yarn") {
    if (!all[original].is_null()) options[original] = all[original];
    if (options[original].is_null()) options[original] = all["max_position_embeddings"];
    if (options["factor"].is_null()) {
      options["factor"] =
          all["max_position_embeddings"].get<double>() / options[original].get<double>();
    }
  }
  json spelt = {{"type", options["rope_type"]}};
  for (const auto& item : options.items()) {
    if (item.value().is_null()) continue;
    const bool real = item.value().is_number() && item.key() != original;
    spelt[item.key()] = real ? json(item.value().get<double>()) : item.value();
  }
  options = spelt;
}

}  // namespace

json portable_config(const json& config) {
  const families::Family family = families::family_of(config);
  json portable = families::respelt(config, family);
  portable.erase("transformers_weights");  // The weights get the usual file names.
  const ModelConfig model = model_config(config);
  if (model.task == ModelTask::classify) families::respell_classes(portable, model.classes);
  if (!model.rotary.frequencies.empty()) spell_out_rope(portable, family);
  return portable;
}

}  // namespace weft
