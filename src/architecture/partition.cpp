#include "architecture/partition.h"

#include <algorithm>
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

}  // namespace

std::vector<int64_t> blocks_per_virtual_stage(const ModelConfig& config, const Layout& layout) {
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

}  // namespace weft
