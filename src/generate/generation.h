// `weft generate`
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "hub/model_files.h"

namespace weft {

/// What is not given comes from the model's generation_config.json.
struct GenerationOptions {
  std::string prompt;
  std::string tokenizer;  ///< As data.tokenizer. Empty: the model's.
  std::string eos;        ///< A token's text or id. Empty: the model's end tokens.
  std::optional<int64_t> max_tokens;
  std::optional<double> temperature;
  std::optional<int64_t> top_k;
  std::optional<double> top_p;
  std::optional<double> repetition_penalty;
  uint64_t seed = 0;
  DType precision = built_for_gpu() ? DType::bf16 : DType::fp32;
};

struct GenerationListener {
  /// Gets the prompt once the model is loaded, and then whole characters as they are made.
  std::function<void(const std::string&)> text;
  std::function<void(const std::string&)> note;
};

struct GenerationSummary {
  enum class Stop { end_token, token_limit, position_limit };

  Stop stop = Stop::end_token;
  int64_t prompt_tokens = 0;
  int64_t new_tokens = 0;      ///< The end token included.
  int64_t unknown_tokens = 0;  ///< Those that the tokenizer lacks, and so gave no text.
  double prompt_seconds = 0;   ///< Until the first new token.
  double later_seconds = 0;
};

GenerationSummary generate(const ModelFiles& model, const GenerationOptions& options,
                           const GenerationListener& listener);

}  // namespace weft
