// The numbers here are those of transformers 5.17.
#include "architecture/families/families.h"

#include <nlohmann/json.hpp>

#include "architecture/inventory.h"
#include "base/edit_distance.h"
#include "tests/support/catch.h"
#include "tests/support/refusal.h"

namespace weft {
namespace {

using nlohmann::json;
using testing::refusal_of;

json config_of(const std::string& family, const std::string& fields = "{}",
               const std::vector<std::string>& overrides = {}) {
  json config = json::parse(fields);
  config["model_type"] = family;
  if (!overrides.empty()) apply_overrides(config, overrides);
  return config;
}

ModelConfig read(const std::string& family, const std::string& fields = "{}",
                 const std::vector<std::string>& overrides = {}) {
  return model_config(config_of(family, fields, overrides));
}

std::vector<int64_t> windows(const ModelConfig& config) {
  std::vector<int64_t> result;
  result.reserve(config.layers.size());
  for (const LayerConfig& layer : config.layers) result.push_back(layer.window);
  return result;
}

TEST_CASE("an empty config gives transformers' default model") {
  const std::tuple<std::string, int64_t, size_t> cases[] = {{"gpt2", 124439808, 148},
                                                            {"llama", 6738415616, 291},
                                                            {"mistral", 7241732096, 291},
                                                            {"qwen2", 12049846272, 387},
                                                            {"qwen3", 12049461248, 355}};
  for (const auto& [family, parameters, tensors] : cases) {
    CHECK(parameter_count(read(family)) == parameters);
    CHECK(named_tensors(read(family)).size() == tensors);
  }
  CHECK(read("gpt2").residual_dropout == 0.1F);
  CHECK(read("gpt2").activation.kind == ActivationKind::gelu_tanh);
  CHECK(read("qwen3", R"({"hidden_size": 64})").head_size == 128);
  CHECK(read("mistral", R"({"num_key_value_heads": null})").kv_heads == 32);
  CHECK_FALSE(read("mistral", R"({"attention_bias": true})").qkv_bias);
}

TEST_CASE("FLOPs are counted as in the PyTorch baseline") {
  CHECK(flops_per_token(read("gpt2", R"({"vocab_size": 50304})"), 1024) == 798031872);
  CHECK(flops_per_token(read("llama", R"({"num_hidden_layers": 16, "hidden_size": 2048,
    "num_key_value_heads": 8, "intermediate_size": 8192, "vocab_size": 128256})"),
                        2048) == 7817134080);
}

TEST_CASE("RoPE has transformers' frequencies to the bit, also after an export") {
  struct Case {
    std::string fields;
    float amplitude;
    std::vector<float> frequencies;
  };
  const Case cases[] = {
      {"{}", 1, {1, 0.31622776F, 0.1F, 0.03162278F, 0.01F, 0.0031622779F, 0.001F, 0.0003162278F}},
      {R"({"rope_theta": 500000})",
       1,
       {1.0F, 0.19392276F, 0.03760603F, 0.007292665F, 0.0014142134F, 0.0002742482F, 5.3182957e-05F,
        1.0313385e-05F}},
      {R"({"rope_scaling": {"type": "linear", "factor": 3}})",
       1,
       {0.33333334F, 0.10540926F, 0.033333335F, 0.010540926F, 0.0033333332F, 0.0010540927F,
        0.00033333336F, 0.000105409265F}},
      {R"({"rope_parameters": {"rope_type": "llama3", "rope_theta": 500000, "factor": 32,
        "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}})",
       1,
       {1.0F, 0.19392276F, 0.03760603F, 0.007292665F, 0.0004295567F, 8.570256e-06F, 1.6619674e-06F,
        3.222933e-07F}},
      {R"({"rope_scaling": {"rope_type": "yarn", "factor": 4}})",
       1.1386294F,
       {1.0F, 0.31622776F, 0.1F, 0.025693506F, 0.0062499996F, 0.0013834966F, 0.00025F,
        7.905695e-05F}},
      {R"({"rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 0.707,
        "beta_fast": 16, "beta_slow": 2, "truncate": false}})",
       1.0857264F,
       {1.0F, 0.31622776F, 0.1F, 0.025102913F, 0.0025401048F, 7.905695e-05F, 2.5e-05F,
        7.9056945e-06F}},
      {R"({"original_max_position_embeddings": 256, "rope_scaling": {"type": "yarn",
        "factor": null, "attention_factor": 1.5, "original_max_position_embeddings": 512}})",
       1.5F,
       {1.0F, 0.24705294F, 0.056250002F, 0.01087033F, 0.00125F, 0.00039528473F, 0.000125F,
        3.9528473e-05F}}};
  for (const Case& test : cases) {
    const json config = config_of("llama", test.fields, {"head_dim=16"});
    const json portable = portable_config(config);
    INFO(test.fields);
    CHECK_FALSE(portable.contains("rope_parameters"));
    for (const json& spelling : {config, portable}) {
      CHECK(model_config(spelling).rotary.frequencies == test.frequencies);
      CHECK(model_config(spelling).rotary.amplitude == test.amplitude);
    }
  }
}

TEST_CASE("windows, scales and the pad token follow the family") {
  using Windows = std::vector<int64_t>;
  const std::string three = R"({"num_hidden_layers": 3, "max_window_layers": 1})";
  CHECK(windows(read("mistral", three)) == Windows{4096, 4096, 4096});
  CHECK(windows(read("mistral", three, {"sliding_window=null"})) == Windows{0, 0, 0});
  CHECK(windows(read("qwen2", three)) == Windows{0, 0, 0});
  CHECK(windows(read("qwen2", three, {"use_sliding_window=true"})) == Windows{0, 4096, 4096});

  json listed = config_of("qwen3", R"({"num_hidden_layers": 3, "use_sliding_window": true,
    "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention", "full_attention"]})");
  CHECK(windows(model_config(listed)) == Windows{5, 0, 0});
  keep_first_layers(listed, 2);
  CHECK(windows(model_config(listed)) == Windows{5, 0});

  CHECK(read("gpt2").layers[3].attention_scale == 0.125F);
  CHECK(read("gpt2", R"({"scale_attn_weights": false, "scale_attn_by_inverse_layer_idx": true})")
            .layers[3]
            .attention_scale == 0.25F);
  CHECK(read("gpt2", R"({"pad_token_id": 7})").padding_token == -1);
  CHECK(read("llama", R"({"pad_token_id": 7})").padding_token == 7);
  CHECK(read("llama", R"({"pad_token_id": -1})").padding_token == 31999);
}

TEST_CASE("an override wins over every other spelling of its setting") {
  const std::string saved = R"({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}})";
  const auto frequencies = [](const std::string& fields, const std::vector<std::string>& set) {
    return read("llama", fields, set).rotary.frequencies;
  };
  CHECK(frequencies(saved, {"rope_theta=10000"}) == frequencies("{}", {}));
  CHECK(frequencies(saved, {"rope_parameters.rope_theta=10000"}) == frequencies("{}", {}));
  const auto halved =
      frequencies(R"({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2}})", {});
  CHECK(frequencies(saved, {R"(rope_scaling={"type": "linear", "factor": 2})"}) == halved);
  CHECK(frequencies(saved, {"rope_scaling.factor=2", "rope_scaling.type=linear"}) == halved);

  CHECK(read("gpt2", R"({"hidden_size": 24})", {"n_embd=48"}).hidden == 48);
  CHECK(read("gpt2", R"({"n_layer": 5})", {"num_hidden_layers=2"}).layers.size() == 2);
  const std::string listed = R"({"num_hidden_layers": 1, "layer_types": ["full_attention"]})";
  CHECK(windows(read("qwen2", listed,
                     {"num_hidden_layers=2", "use_sliding_window=true", "max_window_layers=1"})) ==
        std::vector<int64_t>{0, 4096});
  CHECK(config_of("llama", R"({"note": 1})", {"note=any text"})["note"] == "any text");
}

TEST_CASE("BERT has its published sizes") {
  CHECK(parameter_count(read("bert")) == 109'514'298);
  CHECK(parameter_count(read("bert", R"({"architectures": ["BertForSequenceClassification"]})")) ==
        109'483'778);
}

TEST_CASE("classes follow id2label or num_labels, whichever was set last") {
  using Names = std::vector<std::string>;
  const auto classes = [](const std::vector<std::string>& set) {
    return read("llama", R"({"architectures": ["LlamaForSequenceClassification"],
                             "id2label": {"1": "b", "0": "a"}})",
                set)
        .classes;
  };
  CHECK(classes({}) == Names{"a", "b"});
  CHECK(classes({"num_labels=2"}) == Names{"a", "b"});
  CHECK(classes({"num_labels=3"}) == Names{"LABEL_0", "LABEL_1", "LABEL_2"});
  CHECK(classes({"id2label.1=c"}) == Names{"a", "c"});
  CHECK(classes({R"(id2label=["x", "y", "z"])", "num_labels=3"}) == Names{"x", "y", "z"});
  CHECK_THAT(refusal_of([&] {
               classes({R"(id2label=["x", "y"])", "num_labels=3"});
             }),
             ContainsSubstring("num_labels disagrees"));
  CHECK_THAT(refusal_of([&] { classes({R"(id2label={"1": "x", "2": "y"})"}); }),
             ContainsSubstring("count from 0"));
}

TEST_CASE("a config typed by hand is read and exported as the clean one, or refused") {
  const auto exported = [](const std::string& fields) {
    return portable_config(config_of("llama", fields)).dump();
  };
  const std::string typed = R"({"vocab_size": 1e4, "hidden_size": "64", "head_dim": 8.0,
    "rms_norm_eps": "1e-3", "attention_dropout": 0.0, "mlp_bias": "true", "note": "16"})";
  CHECK(read("llama", typed).vocabulary == 10000);
  CHECK(exported(typed) == exported(R"({"vocab_size": 10000, "hidden_size": 64, "head_dim": 8,
    "rms_norm_eps": 0.001, "attention_dropout": 0.0, "mlp_bias": true, "note": "16"})"));
  CHECK_THAT(exported(typed), ContainsSubstring(R"("attention_dropout":0.0)"));
  CHECK(read("llama", "{}", {"vocab_size=1e3"}).vocabulary == 1000);
  CHECK(read("llama", "{}", {"vocab_size=1_000"}).vocabulary == 1000);
  CHECK(read("llama", "{}", {"tie_word_embeddings=True"}).tied_embeddings);
  CHECK(exported(R"({"eos_token_id": ["1", 2.0], "rope_scaling": {"type": "yarn", "factor": "2",
    "original_max_position_embeddings": 8e3}})") ==
        exported(R"({"eos_token_id": [1, 2], "rope_scaling": {"type": "yarn", "factor": 2.0,
    "original_max_position_embeddings": 8000}})"));
  CHECK_THAT(exported(R"({"id2label": {"0": "1", "1": "True"}, "_num_labels": 2})"),
             ContainsSubstring(R"({"0":"1","1":"True"})"));
  const std::array<std::string, 3> cases[] = {
      {"llama", R"({"hidden_size": 64.5})", "whole number"},
      {"llama", R"({"vocab_size": 1e300})", "whole number"},
      {"llama", R"({"Rope_Theta": 5e5})", "Spell it rope_theta"},
      {"llama", R"({"tie-word-embeddings": true})", "Spell it tie_word_embeddings"},
      {"llama", R"({"tie word embeddings": true})", "Spell it tie_word_embeddings"},
      {"llama", R"({"QuantizationConfig": {"bits": 4}})", "Spell it quantization_config"},
      {"gpt2", R"({"hidden_size ": 24})", "Spell it hidden_size"}};
  for (const auto& test : cases) {
    CHECK_THAT(refusal_of([&] { read(test[0], test[1]); }), ContainsSubstring(test[2]));
  }
}

TEST_CASE("a bad override is refused") {
  const std::pair<std::string, std::string> cases[] = {
      {"hiden_size=8", "nearest is 'hidden_size'"},
      {"sliding_window=8", "no key 'sliding_window'"},
      {"hidden_size", "KEY=VALUE"},
      {"hidden_size.x=1", "hidden_size is not an object"},
      {"hidden_size=big", "hidden_size is \"big\""},
      {"rope_scaling.factor=2", "rope_scaling.factor is 2"},
      {"architectures=" + std::string(100000, '['), "more than 32"}};
  for (const auto& test : cases) {
    CHECK_THAT(refusal_of([&] { read("llama", "{}", {test.first}); }),
               ContainsSubstring(test.second));
  }
  CHECK(edit_distance("kitten", "sitting") == 3);
}

TEST_CASE("a malformed or unsupported field is refused by name") {
  const std::array<std::string, 3> cases[] = {
      {"falcon", "{}", "model_type"},
      {"bert", R"({"is_decoder": true})", "is_decoder"},
      {"bert", R"({"position_embedding_type": "relative_key"})", "position_embedding_type"},
      {"bert", R"({"tie_word_embeddings": false})", "tie_word_embeddings"},
      {"gpt2", R"({"n_head": 7})", "n_head is 7"},
      {"gpt2", R"({"n_layer": 0})", "n_layer"},
      {"gpt2", R"({"n_layer": 1e9})", "n_layer"},
      {"gpt2", R"({"vocab_size": 18446744073709551615})", "vocab_size"},
      {"gpt2", R"({"attn_pdrop": 1})", "attn_pdrop"},
      {"gpt2", R"({"add_cross_attention": true})", "add_cross_attention"},
      {"gpt2", R"({"pruned_heads": {"0": [1]}})", "pruned_heads"},
      {"llama", R"({"hidden_act": "relu2"})", "hidden_act"},
      {"llama", R"({"num_key_value_heads": 5})", "num_key_value_heads"},
      {"llama", R"({"head_dim": 7})", "head_dim"},
      {"llama", R"({"hidden_size": 96})", "num_attention_heads"},
      {"llama", R"({"rms_norm_eps": -1})", "rms_norm_eps"},
      {"llama", R"({"tie_word_embeddings": "yes"})", "tie_word_embeddings"},
      {"llama", R"({"pad_token_id": 32000})", "pad_token_id"},
      {"llama", R"({"is_causal": false})", "is_causal"},
      {"llama", R"({"quantization_config": {"bits": 4}})", "quantization_config"},
      {"llama", R"({"per_layer_config": {"0": {}}})", "per_layer_config"},
      {"llama", R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {"llama", R"({"rope_theta": null})", "rope_theta"},
      {"llama", R"({"rope_scaling": {"type": "dynamic", "factor": 2}})", "dynamic"},
      {"llama", R"({"rope_scaling": {"type": "linear"}})", "lacks rope_scaling.factor"},
      {"llama", R"({"rope_parameters": {"full_attention": {}}})", "rope_parameters.full_attention"},
      {"mistral", R"({"layer_types": []})", "layer_types"},
      {"qwen2", R"({"layer_types": ["full_attention"]})", "32 layers"},
      {"qwen3", R"({"num_hidden_layers": 1, "layer_types": ["sliding_attention"]})",
       "use_sliding_window"}};
  for (const auto& test : cases) {
    CHECK_THAT(refusal_of([&] { read(test[0], test[1]); }), ContainsSubstring(test[2]));
  }
}

TEST_CASE("mixtures of experts have their published sizes") {
  CHECK(parameter_count(read("mixtral")) == 46'702'792'704);
  CHECK(parameter_count(read("qwen3_moe", R"({"num_hidden_layers": 48, "head_dim": 128})")) ==
        30'532'122'624);
  const std::string deepseek = R"({
    "num_hidden_layers": 28, "hidden_size": 2048, "num_attention_heads": 16,
    "num_key_value_heads": 16, "intermediate_size": 10944, "moe_intermediate_size": 1408,
    "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6,
    "first_k_dense_replace": 1})";
  CHECK(parameter_count(read("deepseek", deepseek)) == 16'375'728'128);
  // As benchmarks/torch_baseline.py counts deepseek-moe-2b.
  CHECK(flops_per_token(read("deepseek", deepseek, {"num_hidden_layers=4"}), 4096) ==
        3'513'778'176.0);
}

TEST_CASE("experts' fields are refused by name") {
  const std::pair<std::string, std::string> cases[] = {
      {"mixtral", "router_jitter_noise=0.1"}, {"mixtral", "num_local_experts=0"},
      {"mixtral", "num_experts_per_tok=9"},   {"qwen3_moe", "mlp_only_layers=[-1]"},
      {"qwen3_moe", "decoder_sparse_step=0"}, {"qwen3_moe", "num_experts=1025"},
      {"deepseek", "scoring_func=sigmoid"},   {"deepseek", "seq_aux=false"},
      {"weft", "base_model_type=weft"}};
  for (const auto& one : cases) {
    CHECK_THAT(refusal_of([&] { read(one.first, "{}", {one.second}); }),
               ContainsSubstring(one.second.substr(0, one.second.find('=')) + " is "));
  }
}

}  // namespace
}  // namespace weft
