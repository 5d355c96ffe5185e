#include "tokenizer/merges.h"

#include <algorithm>
#include <array>
#include <bit>
#include <queue>

namespace weft::tokenizing {
namespace {

constexpr size_t few_symbols = 48;

uint64_t join(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

/// A priority queue of (merge rank, position) pairs. A single heap would miss the CPU cache at
/// every level on a word of megabytes, so for long words each rank waits in a bucket until its
/// turn.
class Candidates {
 public:
  Candidates(size_t symbols, size_t ranks) : buckets_(8 * symbols > ranks ? ranks : 0) {}

  void push(int32_t rank, int32_t position) {
    if (static_cast<size_t>(rank) >= next_rank_ && !buckets_.empty()) {
      buckets_[rank].push_back(position);
    } else {
      heap_.push(join(rank, position));
    }
  }

  bool pop(int32_t& rank, int32_t& position) {
    while (heap_.empty() && current_.empty() && next_rank_ < buckets_.size()) {
      current_ = std::move(buckets_[next_rank_++]);
      std::sort(current_.begin(), current_.end(), std::greater<>());
    }
    if (heap_.empty() && current_.empty()) return false;
    uint64_t least = current_.empty() ? UINT64_MAX : join(next_rank_ - 1, current_.back());
    if (!heap_.empty() && heap_.top() < least) {
      least = heap_.top();
      heap_.pop();
    } else {
      current_.pop_back();
    }
    rank = static_cast<int32_t>(least >> 32);
    position = static_cast<int32_t>(least);
    return true;
  }

 private:
  std::vector<std::vector<int32_t>> buckets_;
  size_t next_rank_ = 0;
  std::vector<int32_t> current_;
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> heap_;
};

}  // namespace

Merges::Merges(std::vector<Rule> rules)
    : rules_(std::move(rules)), slots_(std::bit_ceil(2 * rules_.size() + 1)) {
  int32_t next_rank = 0;
  for (const Rule& rule : rules_) {
    slots_[slot_of(rule.left, rule.right)] = {join(rule.left, rule.right), next_rank++};
  }
}

size_t Merges::slot_of(int32_t left, int32_t right) const {
  constexpr uint64_t golden_ratio = 0x9E3779B97F4A7C15;
  const uint64_t pair = join(left, right);
  const size_t mask = slots_.size() - 1;
  size_t at = (pair * golden_ratio >> 36) & mask;
  while (slots_[at].rank != no_rank && slots_[at].pair != pair) at = (at + 1) & mask;
  return at;
}

void Merges::apply(std::vector<int32_t>& ids, size_t start) const {
  const std::span<int32_t> word = std::span(ids).subspan(start);
  if (word.size() < 2) return;
  ids.resize(start + (word.size() <= few_symbols ? merge_few(word) : merge_many(word)));
}

size_t Merges::merge_few(std::span<int32_t> ids) const {
  std::array<int32_t, few_symbols> ranks{};
  size_t pairs = ids.size() - 1;
  for (size_t i = 0; i < pairs; ++i) ranks[i] = rank(ids[i], ids[i + 1]);
  while (pairs > 0) {
    const size_t at = std::min_element(ranks.data(), ranks.data() + pairs) - ranks.data();
    if (ranks[at] == no_rank) break;
    ids[at] = rules_[ranks[at]].merged;
    for (size_t i = at + 1; i < pairs; ++i) {
      ids[i] = ids[i + 1];
      ranks[i] = ranks[i + 1];
    }
    --pairs;
    if (at > 0) ranks[at - 1] = rank(ids[at - 1], ids[at]);
    if (at < pairs) ranks[at] = rank(ids[at], ids[at + 1]);
  }
  return pairs + 1;
}

size_t Merges::merge_many(std::span<int32_t> ids) const {
  struct Symbol {
    int32_t id, previous, next;
    int32_t rank;  ///< The rank of the merge with the next symbol.
  };
  const auto count = narrow<int32_t>(std::ssize(ids));
  std::vector<Symbol> symbols(count);
  for (int32_t i = 0; i < count; ++i) symbols[i] = {ids[i], i - 1, i + 1, no_rank};

  Candidates candidates(ids.size(), rules_.size());
  const auto consider = [&](int32_t at) {
    Symbol& symbol = symbols[at];
    symbol.rank = symbol.next < count ? rank(symbol.id, symbols[symbol.next].id) : no_rank;
    if (symbol.rank != no_rank) candidates.push(symbol.rank, at);
  };
  for (int32_t i = 0; i < count; ++i) consider(i);

  for (int32_t best = 0, at = 0; candidates.pop(best, at);) {
    Symbol& symbol = symbols[at];
    if (symbol.rank != best) continue;
    symbol.id = rules_[best].merged;
    symbols[symbol.next].rank = no_rank;
    symbol.next = symbols[symbol.next].next;
    if (symbol.next < count) symbols[symbol.next].previous = at;
    consider(at);
    if (symbol.previous >= 0) consider(symbol.previous);
  }

  size_t kept = 0;
  for (int32_t at = 0; at < count; at = symbols[at].next) ids[kept++] = symbols[at].id;
  return kept;
}

}  // namespace weft::tokenizing
