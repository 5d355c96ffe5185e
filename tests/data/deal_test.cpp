// How a step's samples are dealt to ranks and micro-batches.
#include "data/deal.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "tests/support/catch.h"

namespace weft {
namespace {

constexpr int64_t longest_dealt = 2048;

std::vector<int64_t> log_normal_lengths(int64_t count, double median, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::lognormal_distribution<double> distribution(std::log(median), 0.8);
  std::vector<int64_t> lengths(count);
  for (int64_t& length : lengths) {
    length = std::clamp<int64_t>(std::llround(distribution(random)), 1, longest_dealt);
  }
  return lengths;
}

/// Checks that the ranks agree on one shape and take every sample once. Returns rank 0's deal.
Deal checked_deal(const std::vector<int64_t>& lengths, BatchShare share) {
  const Deal first = deal_packs(lengths, share);
  std::vector<int> taken(lengths.size());
  for (share.rank = 0; share.rank < share.ranks; ++share.rank) {
    const Deal deal = deal_packs(lengths, share);
    REQUIRE(deal.pack_length == first.pack_length);
    REQUIRE(deal.micro_batches() == first.micro_batches());
    for (int64_t pack = 0; pack < deal.micro_batches(); ++pack) {
      int64_t tokens = 0;
      for (int64_t at = deal.starts[pack]; at < deal.starts[pack + 1]; ++at) {
        tokens += lengths[deal.samples[at]];
        ++taken[deal.samples[at]];
      }
      REQUIRE(tokens <= deal.pack_length);
      REQUIRE(deal.starts[pack + 1] - deal.starts[pack] <= share.pack.samples);
    }
  }
  CHECK(std::ranges::count(taken, 1) == std::ssize(lengths));
  CHECK(first.pack_length <= share.pack.tokens);
  CHECK(first.pack_length % share.pack.unit == 0);
  CHECK(first.micro_batches() <= share.most_micro_batches());
  return first;
}

TEST_CASE("any samples fit the packs that full-length ones would need") {
  const int64_t micro_batch = GENERATE(1, 3);
  const BatchShare share{.global_batch = GENERATE(2, 61),
                         .ranks = GENERATE(1, 7),
                         .micro_batch = micro_batch,
                         .round = GENERATE(1, 4),
                         .pack = {micro_batch * longest_dealt, 8, 128}};
  const double median = GENERATE(3, 900, 1e6);
  const int64_t packs =
      checked_deal(log_normal_lengths(share.global_batch, median, 1), share).micro_batches();
  CHECK((packs % share.round == 0 || packs == share.most_micro_batches()));

  const std::vector<int64_t> many = log_normal_lengths(500, median, 2);
  checked_deal(lengths_that_fit(
                   500, [&](int64_t index) { return many[index]; }, share),
               share);
}

TEST_CASE("packs of log-normal rows are nearly full") {
  const int ranks = GENERATE(1, 8);
  const BatchShare share{192 * ranks, 0, ranks, 8, 1, {8 * longest_dealt, 256, 128}};
  int64_t real = 0;
  int64_t computed = 0;
  for (uint64_t step = 0; step < 20; ++step) {
    const std::vector<int64_t> lengths = log_normal_lengths(share.global_batch, 250, step);
    const Deal deal = checked_deal(lengths, share);
    real += std::reduce(lengths.begin(), lengths.end());
    computed += ranks * deal.micro_batches() * deal.pack_length;
  }
  CHECK(static_cast<double>(real) / static_cast<double>(computed) > 0.975);
}

TEST_CASE("ranks that do not divide a batch take nearly equal ranges of it") {
  const Deal first = deal_in_order(7, {.global_batch = 7, .rank = 0, .ranks = 3, .micro_batch = 2});
  CHECK(first.samples == std::vector<int64_t>{0, 1, 2});
  CHECK(first.starts == std::vector<int64_t>{0, 2, 3});
  const Deal last = deal_in_order(7, {.global_batch = 7, .rank = 2, .ranks = 3, .micro_batch = 2});
  CHECK(last.samples == std::vector<int64_t>{5, 6});
  CHECK(last.starts == std::vector<int64_t>{0, 2, 2});
}

}  // namespace
}  // namespace weft
