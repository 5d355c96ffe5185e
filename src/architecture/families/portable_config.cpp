// The config.json of an export.
#include <nlohmann/json.hpp>

#include "architecture/families/families.h"
#include "architecture/families/spelling.h"

namespace weft {
namespace {

using nlohmann::json;

void spell_out_rope(json& portable, const families::Family& family) {
  families::respell_rope(portable, family);
  json all = families::defaults_of(family);
  all.update(portable);
  const char* theta = all.contains("rotary_emb_base") ? "rotary_emb_base" : "rope_theta";
  portable[theta] = all[theta].get<double>();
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
  // transformers 4 takes LongRoPE only under "type", and its original length only at the top.
  const bool is_longrope = options["rope_type"] == "longrope" || options["rope_type"] == "su";
  if (is_longrope && !all.value(original, json()).is_null()) {
    portable[original] = all[original];
    options.erase(original);
  }
  json spelt = {{"type", is_longrope ? json("longrope") : options["rope_type"]}};
  if (is_longrope) options.erase("rope_type");
  for (const auto& item : options.items()) {
    if (item.value().is_null()) continue;
    const bool real = item.value().is_number() && !item.key().ends_with("_embeddings");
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
  const json padding = families::defaults_of(family)["pad_token_id"];
  if (!padding.is_null()) portable.emplace("pad_token_id", padding);
  if (portable.contains("mtp_num_hidden_layers")) portable["mtp_num_hidden_layers"] = 0;
  if (model.prediction_layers > 0) portable["num_nextn_predict_layers"] = 0;
  if (!model.rotary.frequencies.empty()) spell_out_rope(portable, family);
  return portable;
}

}  // namespace weft
