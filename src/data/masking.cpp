#include "data/masking.h"

#include <cmath>

#include "data/token_file.h"

namespace weft {

Masking::Masking(const DataOptions& options, const Tokenizer& tokenizer, DrawPurpose purpose)
    : rate_(options.mask_rate),
      seed_(options.seed),
      purpose_(purpose),
      random_tokens_(std::min(options.vocabulary, tokenizer.size())),
      special_(std::max(options.vocabulary, tokenizer.size())) {
  if (!(rate_ > 0 && rate_ <= 1)) refuse("data.mask-rate is {}, outside (0, 1].", rate_);
  const auto mask = tokenizer.mask_token();
  if (!mask) {
    refuse(
        "model.task=masked needs a tokenizer with [MASK], or with a mask_token in "
        "tokenizer_config.json. Set data.tokenizer to one.");
  }
  mask_token_ = *mask;
  if (*mask >= options.vocabulary) {
    refuse_token("the mask token", std::to_string(*mask), options.vocabulary);
  }
  for (int32_t id : tokenizer.special_tokens()) special_[id] = true;
}

void Masking::apply(int64_t source, int64_t number, Batch& batch, int64_t row) const {
  for (int64_t position = 0; position < batch.lengths[row]; ++position) {
    const int64_t at = row * batch.length + position;
    int32_t& token = batch.tokens[at];
    if (special_[token]) continue;
    const auto noise = draw(seed_, purpose_, {position, number, source, 0});
    if (unit_fraction(noise[0]) >= rate_) continue;
    batch.labels[at] = token;
    const uint64_t tenth = noise[1] % 10;
    if (tenth < 8) token = mask_token_;
    if (tenth == 8) token = static_cast<int32_t>(noise[2] % random_tokens_);
  }
}

}  // namespace weft
