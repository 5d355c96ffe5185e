#include <cmath>

#include "architecture/families/family.h"

namespace weft::families {
namespace {

TensorNames bert_names() {
  return {.token_embedding = "bert.embeddings.word_embeddings",
          .position_embedding = "bert.embeddings.position_embeddings",
          .token_type_embedding = "bert.embeddings.token_type_embeddings",
          .embedding_norm = "bert.embeddings.LayerNorm",
          .block = "bert.encoder.layer.",
          .attention_norm = "attention.output.LayerNorm",
          .qkv = {"attention.self.query", "attention.self.key", "attention.self.value"},
          .attention_out = "attention.output.dense",
          .mlp_norm = "output.LayerNorm",
          .mlp_in = {"intermediate.dense"},
          .mlp_out = "output.dense",
          .head = "cls.predictions.decoder",
          .head_dense = "cls.predictions.transform.dense",
          .head_norm = "cls.predictions.transform.LayerNorm",
          .head_bias = "cls.predictions",
          .pooler = "bert.pooler.dense",
          .classifier = "classifier",
          .next_sentence = "cls.seq_relationship"};
}

ModelConfig read_bert(const Fields& fields) {
  if (fields.flag("is_decoder")) fields.reject("is_decoder", "weft's BERT is always an encoder");
  if (fields.text("position_embedding_type") != "absolute") {
    fields.reject("position_embedding_type", "weft's BERT has only absolute positions");
  }
  ModelConfig config;
  config.hidden = fields.count("hidden_size", max_width);
  config.heads = config.kv_heads = fields.count("num_attention_heads", max_heads);
  fields.require_divisor("num_attention_heads", "hidden_size");
  config.head_size = config.hidden / config.heads;
  config.mlp_width = fields.count("intermediate_size", max_width);
  config.max_positions = fields.count("max_position_embeddings", max_positions);
  config.layers.assign(fields.count("num_hidden_layers", max_layers),
                       {.attention_scale = static_cast<float>(1 / std::sqrt(config.head_size))});

  config.bidirectional = config.post_norm = config.learned_positions = true;
  config.token_types = fields.count("type_vocab_size", max_vocabulary);
  config.norm = NormKind::layer;
  config.norm_epsilon = static_cast<float>(fields.positive("layer_norm_eps"));
  config.activation = {.kind = fields.activation("hidden_act"), .gated = false};
  config.qkv_bias = config.attention_out_bias = config.mlp_bias = true;

  config.embedding_dropout = config.residual_dropout = fields.dropout("hidden_dropout_prob");
  config.attention_dropout = fields.dropout("attention_probs_dropout_prob");
  config.classifier_dropout = fields.has("classifier_dropout")
                                  ? fields.dropout("classifier_dropout")
                                  : config.residual_dropout;
  config.padding_token = fields.token("pad_token_id");
  config.names = bert_names();
  return config;
}

}  // namespace

Family bert() {
  return {.model_type = "bert",
          .class_prefix = "Bert",
          .language_suffix = "ForMaskedLM",
          .defaults = R"({
            "vocab_size": 30522, "hidden_size": 768, "num_hidden_layers": 12,
            "num_attention_heads": 12, "intermediate_size": 3072, "hidden_act": "gelu",
            "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1,
            "classifier_dropout": null, "max_position_embeddings": 512, "type_vocab_size": 2,
            "layer_norm_eps": 1e-12, "pad_token_id": 0, "position_embedding_type": "absolute",
            "is_decoder": false, "tie_word_embeddings": true})",
          .read = read_bert};
}

}  // namespace weft::families
