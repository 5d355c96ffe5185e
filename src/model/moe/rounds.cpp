#include "model/moe/rounds.h"

#include <algorithm>
#include <cstdlib>

namespace weft {
namespace {

/// The rows that one block of experts receives, in the order in which the rounds take them.
class Arrivals {
 public:
  Arrivals(const GroupCounts& counts, int64_t block)
      : offsets_(counts.offsets),
        experts_((offsets_.cols - 1) / (offsets_.rows / counts.slices)),
        first_expert_(block * experts_),
        starts_(experts_ + 1) {
    for (int64_t local = 0; local < experts_; ++local) {
      starts_[local + 1] = starts_[local];
      for (int sender = 0; sender < offsets_.rows; ++sender) {
        starts_[local + 1] += slots_of(sender, local).count;
      }
    }
  }

  int64_t rows() const { return starts_.back(); }
  /// The position of each expert's first row, and the end.
  const std::vector<int64_t>& starts() const { return starts_; }

  /// Returns the positions at which `rounds` nearly equal rounds start, and the end. A round starts
  /// with an expert if one is near, because the GEMMs would spend whole tiles on a sliver of it.
  std::vector<int64_t> cuts(int64_t rounds, int64_t capacity) const {
    const int64_t size = divide_up(rows(), rounds);
    const int64_t reach = std::min(size / 8, (capacity - size) / 2);
    std::vector<int64_t> cuts{0};
    for (int64_t round = 1; round < rounds; ++round) {
      const int64_t even = rows() * round / rounds;
      const auto distance = [&](int64_t start) { return std::abs(start - even); };
      const int64_t nearest = std::ranges::min(starts_, {}, distance);
      cuts.push_back(distance(nearest) <= reach ? nearest : even);
    }
    cuts.push_back(rows());
    return cuts;
  }

  /// Calls `visit(round, slots, row)` for each run of one sender's slots that lies in one round,
  /// where it starts at `row`. The order is by expert, then sender, then slot. A lone expert takes
  /// half of each sender's slots first, or a round would leave some senders' links idle.
  template <class Visit>
  void each_run(const std::vector<int64_t>& cuts, const Visit& visit) const {
    const int64_t turns = experts_ == 1 ? 2 : 1;
    int64_t position = 0;
    size_t round = 0;
    for (int64_t turn = 0; turn < experts_ * turns; ++turn) {
      for (int sender = 0; sender < offsets_.rows; ++sender) {
        const Round::Run all = slots_of(sender, turn / turns);
        int64_t slot = all.first + all.count * (turn % turns) / turns;
        const int64_t end = all.first + all.count * (turn % turns + 1) / turns;
        while (slot < end) {
          while (position == cuts[round + 1]) ++round;
          const int64_t count = std::min(end - slot, cuts[round + 1] - position);
          visit(round, Round::Run{sender, slot, count}, position - cuts[round]);
          slot += count;
          position += count;
        }
      }
    }
  }

 private:
  Round::Run slots_of(int sender, int64_t local) const {
    const int32_t* offset = offsets_.as<int32_t>() + sender * offsets_.stride + first_expert_;
    return {sender, offset[local], offset[local + 1] - offset[local]};
  }

  Tensor offsets_;
  int64_t experts_;
  int64_t first_expert_;
  std::vector<int64_t> starts_;
};

}  // namespace

std::vector<Round> plan_rounds(const GroupCounts& counts, int member, const RoundLimits& limits) {
  const int slices = counts.slices;
  const int block_count = narrow(counts.offsets.rows / slices);
  std::vector<Arrivals> blocks;
  blocks.reserve(block_count);
  int64_t count = limits.least_rounds;
  for (int block = 0; block < block_count; ++block) {
    count = std::max(count, divide_up(blocks.emplace_back(counts, block).rows(), limits.capacity));
  }

  std::vector<Round> rounds(count);
  for (int block = 0; block < block_count; ++block) {
    const std::vector<int64_t> cuts = blocks[block].cuts(count, limits.capacity);
    const auto keeps = [&](int holder, size_t round) {
      return cuts[round + 1] <= counts.room[holder];
    };
    const bool is_own = block == member / slices;
    blocks[block].each_run(cuts, [&](size_t round, const Round::Run& run, int64_t row) {
      if (is_own) {
        rounds[round].expert_runs.push_back({run.peer, row, run.count, keeps(member, round)});
      }
      if (run.peer != member) return;
      for (int holder = block * slices; holder < (block + 1) * slices; ++holder) {
        rounds[round].slot_runs.push_back({holder, run.first, run.count, keeps(holder, round)});
      }
    });
    for (size_t round = 0; is_own && round < rounds.size(); ++round) {
      rounds[round].is_kept = keeps(member, round);
      for (const int64_t start : blocks[block].starts()) {
        rounds[round].offsets.push_back(
            narrow<int32_t>(std::clamp(start, cuts[round], cuts[round + 1]) - cuts[round]));
      }
    }
  }
  return rounds;
}

}  // namespace weft
