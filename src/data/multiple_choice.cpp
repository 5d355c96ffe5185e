#include "data/multiple_choice.h"

#include <algorithm>

namespace weft {

std::pair<Batch, int64_t> pack_choices(std::span<const Sequence* const> choices,
                                       const BatchShare& share) {
  const std::vector<int64_t> lengths = lengths_that_fit(
      std::ssize(choices), [&](int64_t index) { return std::ssize(choices[index]->tokens); },
      share);
  Batch batch{.length = std::ranges::max(lengths), .deal = deal_packs(lengths, share)};
  for (const int64_t index : batch.deal.samples) {
    const Sequence& choice = *choices[index];
    batch.lengths.push_back(narrow<int32_t>(lengths[index]));
    batch.tokens.insert(batch.tokens.end(), choice.tokens.begin(), choice.tokens.end());
    batch.labels.insert(batch.labels.end(), choice.labels.begin(), choice.labels.end());
    ++batch.samples;
    batch.tokens.resize(batch.samples * batch.length, padding_token);
    batch.labels.resize(batch.samples * batch.length, no_label);
  }
  return {std::move(batch), std::ssize(lengths)};
}

void ChoiceTally::add(const Choices& item, std::span<const double> losses) {
  std::vector<double> per_character(losses.begin(), losses.end());
  for (size_t index = 0; index < losses.size(); ++index) {
    per_character[index] /= static_cast<double>(item.choices[index].characters);
  }
  const auto is_right = [&](std::span<const double> values) {
    return std::ranges::min_element(values) - values.begin() == item.label ? 1 : 0;
  };
  const std::vector<int32_t>& labels = item.choices.at(item.label).labels;
  *this += {.items = 1,
            .right = is_right(losses),
            .right_norm = is_right(per_character),
            .tokens = std::ssize(labels) - std::ranges::count(labels, no_label),
            .loss = losses[item.label]};
}

void ChoiceTally::operator+=(const ChoiceTally& other) {
  items += other.items;
  right += other.right;
  right_norm += other.right_norm;
  tokens += other.tokens;
  loss += other.loss;
}

}  // namespace weft
