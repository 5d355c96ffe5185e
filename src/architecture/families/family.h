// A family reads one kind of config.json. docs/contributing.md lists the steps to add one.
#pragma once

#include <string_view>
#include <vector>

#include "architecture/config.h"
#include "architecture/families/fields.h"

namespace weft::families {

/// Another name for a key. If a file has both, the alias wins, as in transformers.
struct Alias {
  std::string_view alias;
  std::string_view key;
};

struct Family {
  std::string_view model_type;
  /// The classes of transformers are this prefix and "Model", or this prefix and a head's suffix.
  std::string_view class_prefix;
  std::string_view language_prefix;  ///< If the language model's class has another prefix.
  std::string_view language_suffix = "ForCausalLM";
  /// A JSON object of every key that the family reads, with the default of transformers.
  std::string defaults;
  std::vector<Alias> aliases;
  ModelConfig (*read)(const Fields& fields) = nullptr;
  bool in_transformers = true;  ///< If not, an export warns that transformers cannot load it.
  bool has_classifier = true;   ///< Whether transformers has a class for that task too.
  /// Whether rope_parameters holds one object for full_attention and one for sliding_attention.
  bool rope_by_layer = false;
  bool yarn_is_longrope = false;  ///< Whether "yarn" is an old name of that type of RoPE.
};

Family bert();
Family gpt2();
Family llama();
Family mistral();
Family qwen2();
Family qwen3();
Family gemma2();
Family gemma3_text();
Family olmo2();
Family olmo3();
Family phi3();
Family smollm3();
Family granite();
Family gpt_neox();
Family ministral3();
Family mixtral();
Family qwen2_moe();
Family qwen3_moe();
Family olmoe();
Family deepseek();
Family deepseek_v3();
Family glm4_moe();
Family gpt_oss();
Family qwen3_next();
Family qwen3_5_text();
Family qwen3_5_moe_text();

/// Every family but weft's own.
const std::vector<Family>& known_families();

/// weft's own model type: the dense family that base_model_type names, with a few more keys.
Family extended(const Fields& fields);

inline constexpr const char* extended_type = "weft";

/// The model types whose text_config weft reads.
std::vector<std::string_view> multimodal_types();
/// Whether `name` is the class of the multimodal model around this family. A text model that was
/// cut out of such a model may still name it in `architectures`.
bool is_wrapper_class(const std::string& name, const std::string& family);
/// Fills in the prefixes of a text model that is part of a multimodal one.
void read_wrapper(const nlohmann::json& values, ModelConfig& config);

/// The family that `config` names in model_type.
Family family_of(const nlohmann::json& config);

/// The family's defaults, and those that all families share.
nlohmann::json defaults_of(const Family& family);

/// Fills in the task that `architectures` names, or else the family's language task, and its
/// classes.
void read_task(const nlohmann::json& values, const Fields& fields, ModelConfig& config);

/// Sets num_labels or id2label, and removes whatever the file said about the classes before.
void set_classes(nlohmann::json& config, const std::string& key, const nlohmann::json& value);

/// Leaves the classes in id2label and label2id, as transformers saves them.
void respell_classes(nlohmann::json& config, const std::vector<std::string>& classes);

/// `config` with the value of each alias moved to its key.
nlohmann::json without_aliases(nlohmann::json config, const Family& family);

}  // namespace weft::families
