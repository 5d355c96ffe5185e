#include "data/deal.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>
#include <queue>

namespace weft {
namespace {

int64_t in_whole_rounds(int64_t micro_batches, const BatchShare& share) {
  return std::min(round_up(std::max<int64_t>(micro_batches, 1), share.round),
                  share.most_micro_batches());
}

std::vector<int64_t> by_falling_length(std::span<const int64_t> lengths) {
  std::vector<int64_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](int64_t at) { return lengths[at]; });
  return order;
}

/// Puts each sample, from the longest down, into the emptiest pack. That evens out the tokens, and
/// also the long samples, whose attention costs most. Returns nothing if a sample does not fit.
std::optional<Deal> spread_over_packs(std::span<const int64_t> lengths,
                                      std::span<const int64_t> longest_first, int64_t micro_batches,
                                      const BatchShare& share) {
  using Load = std::pair<int64_t, int64_t>;  // A pack's tokens, and its index.
  std::priority_queue<Load, std::vector<Load>, std::greater<>> open;
  std::vector<std::vector<int64_t>> packs(micro_batches * share.ranks);
  for (int64_t pack = 0; pack < std::ssize(packs); ++pack) open.emplace(0, pack);
  int64_t fullest = 0;
  for (const int64_t sample : longest_first) {
    if (open.empty()) return std::nullopt;
    const auto [tokens, pack] = open.top();
    open.pop();
    fullest = std::max(fullest, tokens + lengths[sample]);
    if (fullest > share.pack.tokens) return std::nullopt;
    packs[pack].push_back(sample);
    if (std::ssize(packs[pack]) < share.pack.samples) open.emplace(tokens + lengths[sample], pack);
  }

  Deal deal{.pack_length = share.pack.trimmed(fullest)};
  for (int64_t turn = 0; turn < micro_batches; ++turn) {
    // Earlier packs have longer samples, so the ranks take turns in alternating directions.
    const int place = turn % 2 == 0 ? share.rank : share.ranks - 1 - share.rank;
    const std::vector<int64_t>& pack = packs[turn * share.ranks + place];
    deal.samples.insert(deal.samples.end(), pack.begin(), pack.end());
    deal.starts.push_back(std::ssize(deal.samples));
  }
  return deal;
}

}  // namespace

int64_t PackLimits::trimmed(int64_t used) const {
  constexpr int64_t lengths_per_doubling = 16;
  const int64_t least = std::max<int64_t>(used, 1);
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(least)));
  return std::min(round_up(least, round_up(divide_up(power, lengths_per_doubling), unit)), tokens);
}

int64_t start_of_part(int64_t n, int64_t parts, int64_t count) {
  return count / parts * n + std::min(n, count % parts);
}

Deal deal_in_order(int64_t count, const BatchShare& share) {
  expect(count <= share.global_batch, "no more samples than the global batch");
  const int64_t first = start_of_part(share.rank, share.ranks, count);
  const int64_t own = start_of_part(share.rank + 1, share.ranks, count) - first;
  Deal deal;
  deal.samples.resize(own);
  std::iota(deal.samples.begin(), deal.samples.end(), first);
  const int64_t turns = in_whole_rounds(divide_up(count, share.ranks * share.micro_batch), share);
  for (int64_t turn = 1; turn <= turns; ++turn) {
    deal.starts.push_back(std::min(turn * share.micro_batch, own));
  }
  return deal;
}

Deal deal_packs(std::span<const int64_t> lengths, const BatchShare& share) {
  const std::vector<int64_t> order = by_falling_length(lengths);
  const auto spread = [&](int64_t micro_batches) {
    return spread_over_packs(lengths, order, in_whole_rounds(micro_batches, share), share);
  };

  // Short samples nearly always fit the least number of packs. Otherwise this bisects.
  int64_t too_few =
      divide_up(std::reduce(lengths.begin(), lengths.end()), share.ranks * share.pack.tokens);
  if (std::optional<Deal> deal = spread(too_few)) return std::move(*deal);
  int64_t enough = share.most_micro_batches();
  while (enough - too_few > 1) {
    const int64_t middle = (too_few + enough) / 2;
    (spread(middle) ? enough : too_few) = middle;
  }
  std::optional<Deal> deal = spread(enough);
  expect(deal.has_value(), "the most micro-batches to hold any step's samples");
  return std::move(*deal);
}

std::vector<int64_t> lengths_that_fit(int64_t count,
                                      const std::function<int64_t(int64_t)>& length_of,
                                      const BatchShare& share) {
  const int64_t micro_batches = share.most_micro_batches();
  const int64_t packs = micro_batches * share.ranks;
  std::vector<int64_t> lengths;
  for (int64_t room = packs * share.pack.tokens;
       room > 0 && std::ssize(lengths) < std::min(count, packs * share.pack.samples);
       room -= lengths.back()) {
    lengths.push_back(length_of(std::ssize(lengths)));
  }
  while (!spread_over_packs(lengths, by_falling_length(lengths), micro_batches, share)) {
    expect(lengths.size() > 1, "a pack to hold any one sample");
    lengths.resize(lengths.size() * 15 / 16);
  }
  return lengths;
}

}  // namespace weft
