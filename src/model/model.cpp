#include "model/model.h"

#include <cmath>

#include "architecture/partition.h"
#include "model/block.h"
#include "model/embedding.h"
#include "model/forward_only.h"
#include "model/heads/classifier.h"
#include "model/heads/head.h"

namespace weft {

template <class Kind, class... Arguments>
void Model::add_unit(int virtual_stage, const ModelContext& context,
                     const Arguments&... arguments) {
  parameters_.begin_unit(virtual_stage);
  units_by_virtual_stage_[virtual_stage].push_back(narrow(std::ssize(units_)));
  units_.push_back(std::make_unique<Kind>(context, parameters_, arguments...));
}

Model::Model(const ModelContext& context) : rope_tables_(context) {
  const ModelConfig& config = context.config;
  const Layout& layout = context.mesh.layout();
  const auto skip_backward = [&](bool is_embedding) {
    units_.back() = std::make_unique<ForwardOnly>(std::move(units_.back()), is_embedding);
  };
  const std::vector<double> blocks =
      blocks_per_virtual_stage(config, layout, context.longest_sequence, context.fp8);
  int64_t end = 0;  // This and `first` count half blocks.
  for (int virtual_stage = 0; virtual_stage < layout.total_virtual_stages(); ++virtual_stage) {
    const int64_t first = end;
    end += std::lround(2 * blocks[virtual_stage]);
    if (virtual_stage % layout.pipeline != context.mesh.stage()) continue;
    if (virtual_stage == 0) {
      add_unit<Embedding>(virtual_stage, context, embedding_modules(config));
      if (config.skipped.embedding) skip_backward(/*is_embedding=*/true);
    }
    for (int64_t layer = first / 2; 2 * layer < end; ++layer) {
      const Block::Halves halves{.attention = 2 * layer >= first,
                                 .feed_forward = 2 * layer + 1 < end};
      add_unit<Block>(virtual_stage, context, block_modules(config, layer), rope_tables_, halves);
      if (layer < config.skipped.layers) skip_backward(/*is_embedding=*/false);
    }
    if (virtual_stage < layout.total_virtual_stages() - 1) continue;
    if (config.task == ModelTask::classify) {
      add_unit<Classifier>(virtual_stage, context, head_modules(config));
    } else {
      add_unit<Head>(virtual_stage, context, head_modules(config));
    }
  }
}

}  // namespace weft
