#include "data/sample.h"

namespace weft {
namespace {

bool has_several_sequences(RowKind kind) {
  return kind == RowKind::pair || kind == RowKind::choices;
}

}  // namespace

void append_stored(const Sample& sample, RowKind kind, std::vector<int32_t>& values) {
  values.push_back(narrow<int32_t>(sample.label));
  for (const Sequence& sequence : sample.sequences) {
    if (has_several_sequences(kind)) {
      values.push_back(narrow<int32_t>(std::ssize(sequence.tokens)));
      values.push_back(narrow<int32_t>(sequence.characters));
    }
    values.insert(values.end(), sequence.tokens.begin(), sequence.tokens.end());
    values.insert(values.end(), sequence.labels.begin(), sequence.labels.end());
  }
}

Sample parse_stored(const std::vector<int32_t>& values, RowKind kind) {
  Sample sample{.label = values.at(0)};
  auto next = values.begin() + 1;
  do {
    Sequence& sequence = sample.sequences.emplace_back();
    int64_t length = std::ssize(values) / 2;
    if (has_several_sequences(kind)) {
      if (values.end() - next < 2) return {};
      length = *next++;
      sequence.characters = *next++;
    }
    if (length < 0 || 2 * length > values.end() - next) return {};
    sequence.tokens.assign(next, next + length);
    sequence.labels.assign(next + length, next + 2 * length);
    next += 2 * length;
  } while (next != values.end());
  return sample;
}

int64_t stored_tokens(int64_t values, RowKind kind) {
  return values / 2 - (has_several_sequences(kind) ? 2 : 0);
}

}  // namespace weft
