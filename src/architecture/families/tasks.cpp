// What config.json says of a model's head: its task in `architectures`, and its classes.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "architecture/families/families.h"
#include "architecture/families/family.h"

namespace weft {
namespace {

using families::Fields;
using nlohmann::json;

constexpr std::string_view classifier_ending = "ForSequenceClassification";

std::vector<std::string> architectures_of(const json& config) {
  std::vector<std::string> names;
  for (const json& entry : config.value("architectures", json())) {
    names.push_back(entry.is_string() ? entry.get<std::string>() : entry.dump());
  }
  return names;
}

bool names_classifier(const json& config) {
  const std::vector<std::string> names = architectures_of(config);
  return !names.empty() && names[0].ends_with(classifier_ending);
}

/// Whether a transformers class has either no head or a head for the model's task.
bool fits_task(const std::string& name, const ModelConfig& model) {
  if (name == class_names(model).headless) return true;
  switch (model.task) {
    case ModelTask::causal:
      if (families::is_wrapper_class(name, model.family)) return true;
      return name.ends_with("ForCausalLM") || name.ends_with("LMHeadModel") ||
             name.ends_with("DoubleHeadsModel") || name.ends_with("WithValueHead");
    case ModelTask::masked:
      return name.ends_with("ForMaskedLM") || name.ends_with("ForPreTraining");
    default:
      return name.ends_with(classifier_ending);
  }
}

std::vector<std::string> named_classes(const Fields& fields, const Fields& names) {
  const int64_t count = std::ssize(names.keys());
  if (count == 0 || count > families::max_classes) {
    fields.reject("id2label", fmt::format("must name from 1 to {} classes", families::max_classes));
  }
  if (fields.has("num_labels") && fields.count("num_labels", families::max_classes) != count) {
    fields.reject("num_labels", fmt::format("id2label names {} classes", count));
  }
  std::vector<std::string> classes;
  for (int64_t number = 0; number < count; ++number) {
    const std::string key = std::to_string(number);
    if (!names.has(key)) fields.reject("id2label", "its keys must count from 0 without a gap");
    classes.push_back(names.text(key));
  }
  return classes;
}

std::vector<std::string> read_classes(const Fields& fields) {
  if (const auto names = fields.object("id2label")) return named_classes(fields, *names);
  std::vector<std::string> classes(
      fields.has("num_labels") ? fields.count("num_labels", families::max_classes) : 2);
  for (size_t number = 0; number < classes.size(); ++number) {
    classes[number] = fmt::format("LABEL_{}", number);
  }
  return classes;
}

json by_number(const json& list) {
  json object = json::object();
  for (const json& name : list) object.emplace(std::to_string(object.size()), name);
  return object;
}

}  // namespace

namespace families {

void read_task(const json& values, const Fields& fields, ModelConfig& config) {
  if (names_classifier(values)) {
    config.task = ModelTask::classify;
    config.classes = read_classes(fields);
    return;
  }
  config.task = language_task(config);
  if (config.task == ModelTask::masked && !config.tied_embeddings) {
    // Versions of transformers disagree on which bias an untied head uses.
    fields.reject("tie_word_embeddings", "weft's masked head is always tied to the embedding");
  }
}

void set_classes(json& config, const std::string& key, const json& value) {
  if (key == "num_labels" && json(config.value("id2label", json()).size()) == value) {
    config.erase(key);  // The names stay.
    return;
  }
  for (const char* old : {"num_labels", "id2label", "label2id"}) config.erase(old);
  config[key] = key == "id2label" && value.is_array() ? by_number(value) : value;
}

void respell_classes(json& config, const std::vector<std::string>& classes) {
  config.erase("num_labels");
  config["id2label"] = by_number(classes);
  json& numbers = config["label2id"] = json::object();
  for (size_t number = 0; number < classes.size(); ++number) numbers[classes[number]] = number;
}

}  // namespace families

ModelTask language_task(const ModelConfig& config) {
  return config.bidirectional ? ModelTask::masked : ModelTask::causal;
}

ClassNames class_names(const ModelConfig& config) {
  const families::Family family = families::family_of({{"model_type", config.family}});
  const bool classifies = config.task == ModelTask::classify;
  const std::string_view prefix =
      classifies || family.language_prefix.empty() ? family.class_prefix : family.language_prefix;
  return {.headless = fmt::format("{}Model", family.class_prefix),
          .with_head =
              fmt::format("{}{}", prefix, classifies ? classifier_ending : family.language_suffix),
          .in_transformers = family.in_transformers,
          .has_head_class = !classifies || family.has_classifier};
}

void set_task(json& config, ModelTask task) {
  // The head that the file asks for is not read, so that one which weft lacks can be replaced.
  const families::Family family = families::family_of(config);
  json wanted = config;
  wanted["architectures"] = {
      class_names({.family = std::string(family.model_type), .task = task}).with_head};
  const ModelConfig model = model_config(wanted);
  if (model.task != task) {
    refuse("model.task is {0}, but a {1} model's tokens {2}. Set it to {3} or classify",
           model.bidirectional ? "causal" : "masked", model.family,
           model.bidirectional ? "see the ones after them" : "see only the ones before them",
           model.bidirectional ? "masked" : "causal");
  }
  const std::vector<std::string> names = architectures_of(config);
  const auto fits = [&](const std::string& name) { return fits_task(name, model); };
  if (names_classifier(config) != (task == ModelTask::classify) ||
      !std::all_of(names.begin(), names.end(), fits))
    config = std::move(wanted);
}

void require_trainable_head(const json& config) {
  const ModelConfig model = model_config(config);
  for (const std::string& name : architectures_of(config)) {
    if (fits_task(name, model)) continue;
    refuse(
        "config.json: architectures names {:.80}, whose head weft lacks. Set model.task={} or "
        "classify to train it with another",
        name, model.bidirectional ? "masked" : "causal");
  }
  if (model.task != ModelTask::classify) return;
  const Fields fields(config, nullptr);
  if (fields.has("problem_type") && fields.text("problem_type") != "single_label_classification") {
    fields.reject("problem_type",
                  "weft gives each sample one class. For that, use model.set=problem_type=null");
  }
  if (model.classes.size() < 2) {
    refuse(
        "config.json has one label, which means regression, and weft only classifies. Set "
        "num_labels or id2label with model.set");
  }
  std::vector<std::string> sorted = model.classes;
  std::ranges::sort(sorted);
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
    refuse(
        "config.json: id2label names two classes \"{:.80}\". Give each its own name, there or "
        "with model.set",
        *twice);
  }
}

bool differ_in_head(const json& config, const json& other) {
  const auto keys = {"architectures", "id2label", "num_labels"};
  return std::any_of(keys.begin(), keys.end(), [&](const char* key) {
    return config.value(key, json()) != other.value(key, json());
  });
}

}  // namespace weft
