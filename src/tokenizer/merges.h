// Applies the merge rules of byte-pair encoding.
#pragma once

#include <span>
#include <vector>

#include "base/counts.h"

namespace weft::tokenizing {

class Merges {
 public:
  struct Rule {
    int32_t left = 0;
    int32_t right = 0;
    int32_t merged = 0;
  };

  /// `rules` are in order of priority, so a rule's index is its merge rank.
  explicit Merges(std::vector<Rule> rules = {});

  /// Merges ids[start...] until no rule applies: the lowest rank first, then the leftmost.
  void apply(std::vector<int32_t>& ids, size_t start) const;

 private:
  static constexpr int32_t no_rank = INT32_MAX;

  struct Slot {
    uint64_t pair = 0;
    int32_t rank = no_rank;
  };

  size_t slot_of(int32_t left, int32_t right) const;
  int32_t rank(int32_t left, int32_t right) const { return slots_[slot_of(left, right)].rank; }
  size_t merge_few(std::span<int32_t> ids) const;
  size_t merge_many(std::span<int32_t> ids) const;

  std::vector<Rule> rules_;
  /// A hash table with open addressing, because these look-ups are most of the work.
  std::vector<Slot> slots_;
};

}  // namespace weft::tokenizing
