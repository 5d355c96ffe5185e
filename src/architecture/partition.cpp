#include "architecture/partition.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>

#include "architecture/inventory.h"

namespace weft {
namespace {

// A cost counts the matrix weights that one token is multiplied by.

/// Assigns blocks to virtual stages as if all blocks cost the same.
std::vector<int64_t> deal_blocks(const ModelConfig& config, const Layout& layout,
                                 int64_t block_cost) {
  const int last = layout.total_virtual_stages() - 1;
  std::vector<int64_t> blocks(layout.total_virtual_stages());
  std::vector<int64_t> virtual_stage_costs(layout.total_virtual_stages());
  std::vector<int64_t> stage_costs(layout.pipeline);
  const auto charge = [&](int virtual_stage, int64_t cost) {
    virtual_stage_costs[virtual_stage] += cost;
    stage_costs[virtual_stage % layout.pipeline] += cost;
  };
  // Later virtual stages win ties, because they keep fewer micro-batches in flight.
  const auto load = [&](int virtual_stage) {
    return std::tuple(virtual_stage_costs[virtual_stage] > 0,
                      stage_costs[virtual_stage % layout.pipeline],
                      virtual_stage_costs[virtual_stage], -virtual_stage);
  };

  charge(last, head_weights_per_token(config));
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    int lightest = 0;
    for (int virtual_stage = 1; virtual_stage <= last; ++virtual_stage) {
      if (load(virtual_stage) < load(lightest)) lightest = virtual_stage;
    }
    ++blocks[lightest];
    charge(lightest, block_cost);
  }
  return blocks;
}

/// `cost_before[n]` is the cost of the first n blocks.
int64_t heaviest_stage(const ModelConfig& config, const Layout& layout,
                       const std::vector<int64_t>& cost_before,
                       const std::vector<int64_t>& blocks) {
  std::vector<int64_t> stage_costs(layout.pipeline);
  stage_costs.back() = head_weights_per_token(config);
  int64_t first = 0;
  for (int virtual_stage = 0; virtual_stage < layout.total_virtual_stages();
       first += blocks[virtual_stage++]) {
    stage_costs[virtual_stage % layout.pipeline] +=
        cost_before[first + blocks[virtual_stage]] - cost_before[first];
  }
  return std::ranges::max(stage_costs);
}

std::vector<int64_t> whole_blocks(const ModelConfig& config, const Layout& layout) {
  std::vector<int64_t> cost_before{0};
  for (const LayerConfig& layer : config.layers) {
    cost_before.push_back(cost_before.back() + block_weights_per_token(config, layer));
  }
  const int64_t layers = std::ssize(config.layers);
  std::vector<int64_t> blocks = deal_blocks(config, layout, cost_before.back() / layers);
  if (std::ranges::count(config.layers, true, &LayerConfig::has_experts) % layers == 0)
    return blocks;

  // If dense and MoE blocks are mixed, blocks are moved between virtual stages for as long as that
  // lightens the heaviest stage.
  int64_t heaviest = heaviest_stage(config, layout, cost_before, blocks);
  for (int64_t before = 0; before != heaviest;) {
    before = heaviest;
    for (int from = 0; from < layout.total_virtual_stages(); ++from) {
      for (int to = 0; to < layout.total_virtual_stages() && blocks[from] > 1; ++to) {
        std::vector<int64_t> moved = blocks;
        --moved[from];
        ++moved[to];
        if (const int64_t cost = heaviest_stage(config, layout, cost_before, moved);
            cost < heaviest) {
          heaviest = cost;
          blocks = std::move(moved);
        }
      }
    }
  }
  return blocks;
}

/// Evens out a partition by moving half blocks. The head rarely costs a whole number of blocks, so
/// whole ones can leave a stage with a tenth more work than the others.
class HalfBlocks {
 public:
  HalfBlocks(const ModelConfig& config, const Layout& layout, int64_t length, bool fp8)
      : stages_(layout.pipeline), head_(static_cast<double>(head_weights_per_token(config))) {
    // Attention's kernels run at about this fraction of a GEMM's rate.
    constexpr double attention_rate = 0.625;
    // In fp8, the blocks' GEMMs and their casts take about this share of the time. The head has
    // none.
    const double weight_cost = fp8 ? 0.7 : 1;
    for (const LayerConfig& layer : config.layers) {
      const int64_t block = block_weights_per_token(config, layer);
      const int64_t projections = attention_weights_per_token(config, layer);
      const int64_t keys = config.bidirectional ? length
                           : layer.window > 0   ? std::min(layer.window, length / 2)
                                                : length / 2;
      const double scores = layer.has_delta_net
                                ? 0
                                : static_cast<double>(keys * config.heads *
                                                      (config.head_size + config.value_size())) /
                                      attention_rate;
      cost_before_.push_back(cost_before_.back() + weight_cost * static_cast<double>(projections) +
                             scores);
      cost_before_.push_back(cost_before_.back() +
                             weight_cost * static_cast<double>(block - projections));
    }
  }

  /// Takes and returns the number of halves in each virtual stage.
  std::vector<int64_t> balance(const std::vector<int64_t>& start) const {
    // A plan builds the same model for each stage and each dry run, and the search is slow.
    using Question = std::tuple<size_t, double, std::vector<double>, std::vector<int64_t>>;
    thread_local std::map<Question, std::vector<int64_t>> answers;
    std::vector<int64_t>& answer = answers[{stages_, head_, cost_before_, start}];
    if (answer.empty()) answer = search(start);
    return answer;
  }

 private:
  std::vector<int64_t> search(const std::vector<int64_t>& start) const {
    const std::vector<double> start_costs = costs_of(start);
    std::vector<int64_t> halves = start;
    while (improve(halves, start_costs)) {
    }
    // The costs are only estimates, so a small gain is no reason to cut a block.
    constexpr double least_gain = 1.02;
    const double heaviest = std::ranges::max(by_stage(costs_of(halves)));
    return heaviest * least_gain <= std::ranges::max(by_stage(start_costs)) ? halves : start;
  }

  /// Makes the best move of a half or a whole block from one virtual stage to another, if any
  /// helps.
  bool improve(std::vector<int64_t>& halves, const std::vector<double>& start_costs) const {
    const std::vector<int64_t> before = halves;
    double least = unevenness(costs_of(before));
    for (size_t from = 0; from < before.size(); ++from) {
      const int64_t spare = before[from] - (from + 1 == before.size() ? 0 : 1);
      for (size_t to = 0; to < before.size(); ++to) {
        for (int64_t count = 1; count <= std::min<int64_t>(spare, 2); ++count) {
          std::vector<int64_t> moved = before;
          moved[from] -= count;
          moved[to] += count;
          const std::vector<double> costs = costs_of(moved);
          const double value = unevenness(costs);
          if (value >= least * (1 - 1e-9) || burdens_first_stage(costs, start_costs)) continue;
          least = value;
          halves = std::move(moved);
        }
      }
    }
    return halves != before;
  }

  /// The first stage has the most micro-batches in flight, and so the least memory to spare.
  bool burdens_first_stage(const std::vector<double>& costs,
                           const std::vector<double>& start_costs) const {
    for (size_t index = 0; index < costs.size(); index += stages_) {
      if (costs[index] > start_costs[index] * (1 + 1e-9)) return true;
    }
    return false;
  }

  /// The heaviest stage sets the pace. Neighbours can drift apart only by about one pass, so uneven
  /// virtual stages cost time too, even where their sums are even.
  double unevenness(const std::vector<double>& costs) const {
    const auto squares = [](const std::vector<double>& values) {
      return std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    };
    const double laps = static_cast<double>(costs.size()) / static_cast<double>(stages_);
    return squares(by_stage(costs)) + laps / 2 * squares(costs);
  }

  std::vector<double> costs_of(const std::vector<int64_t>& halves) const {
    std::vector<double> costs(halves.size());
    int64_t first = 0;
    for (size_t index = 0; index < halves.size(); first += halves[index++]) {
      costs[index] = cost_before_[first + halves[index]] - cost_before_[first];
    }
    costs.back() += head_;
    return costs;
  }

  std::vector<double> by_stage(const std::vector<double>& costs) const {
    std::vector<double> sums(stages_);
    for (size_t index = 0; index < costs.size(); ++index) sums[index % stages_] += costs[index];
    return sums;
  }

  size_t stages_;
  double head_;
  std::vector<double> cost_before_{0.0};  ///< The cost of the first n halves.
};

}  // namespace

std::vector<double> blocks_per_virtual_stage(const ModelConfig& config, const Layout& layout,
                                             int64_t sequence_length, bool fp8) {
  // The search takes cubic time, and with more virtual stages than this each has only a few blocks.
  constexpr int most_searched = 48;
  std::vector<int64_t> halves = whole_blocks(config, layout);
  for (int64_t& count : halves) count *= 2;
  if (layout.pipeline > 1 && layout.total_virtual_stages() <= most_searched &&
      !config.parallel_branches) {
    halves = HalfBlocks(config, layout, sequence_length, fp8).balance(halves);
  }
  std::vector<double> blocks(halves.size());
  std::ranges::transform(halves, blocks.begin(),
                         [](int64_t count) { return static_cast<double>(count) / 2; });
  return blocks;
}

}  // namespace weft
