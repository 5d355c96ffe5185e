// Blocks with experts and a final norm, without embedding or head, on four ranks against one. Runs
// over MPI in a CPU build and over NCCL in a GPU build.
#include <cmath>
#include <map>

#include "architecture/inventory.h"
#include "engine/engine.h"
#include "hub/config_text.h"
#include "kernels/elementwise.h"
#include "memory/fillers.h"
#include "model/block.h"
#include "parallel/counting_network.h"
#include "tests/support/catch.h"
#include "tests/support/four_ranks.h"

namespace weft {
namespace {

using namespace four_ranks;

constexpr int64_t samples = 16;
constexpr int64_t length = 7;
constexpr float loss_scale = 1024;

const char* const deepseek = R"({"model_type": "deepseek", "num_hidden_layers": 2,
    "hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 32,
    "moe_intermediate_size": 32, "n_routed_experts": 4, "n_shared_experts": 1,
    "num_experts_per_tok": 1, "vocab_size": 8, "initializer_range": 0.2})";

/// Whole tensors by name, with zeros for the elements that another rank owns.
using Weights = std::map<std::string, std::vector<double>>;

class Trunk {
 public:
  Trunk(const Layout& layout, DType precision, int rank, Network& links)
      : options_{.config = parse_model_config(deepseek),
                 .layout = layout,
                 .precision = precision,
                 .sequence_length = length,
                 .micro_batch = samples / layout.data},
        context_(make_context(options_, rank, *device, links)),
        rope_tables_(context_) {
    for (int64_t layer = 0; layer < 2; ++layer) {
      table_.begin_unit(0);
      blocks_.push_back(std::make_unique<Block>(
          context_, table_, block_modules(options_.config, layer), rope_tables_));
    }
    table_.begin_unit(0);
    norm_.emplace(context_, table_, head_modules(options_.config).norm);
    const UpdateRules sgd = update_rules({.name = "sgd", .weight_decay = 0});
    store_.emplace(table_.units(), ChunkOptions{.dtype = precision, .rules = sgd}, *device, links,
                   context_.mesh);
    store_->fill(Field::master, random_filler(context_.compute, 0, tensor_specs(options_.config)));
    store_->share_weights();
  }

  /// Takes one SGD step with a learning rate of 1. The loss is the mean hidden state.
  void step(uint64_t number) {
    Stream& compute = context_.compute;
    const Buffer tokens = compute.allocate(DType::i32, 1, context_.rows.all_rows);
    kernels::fill(compute, 0, tokens);
    const EvenPlaces places(context_);
    const MicroBatch batch{.first_sample = context_.mesh.data_rank() * options_.micro_batch,
                           .tokens = tokens,
                           .places = places};
    Buffer hidden = embeddings(batch, number);
    std::vector<std::unique_ptr<Unit::Saved>> saved;
    for (int unit = 0; unit < 2; ++unit) {
      visit({.unit = unit}, [&] {
        Unit::Result result = blocks_[unit]->forward(batch, std::move(hidden));
        hidden = std::move(result.output);
        saved.push_back(std::move(result.saved));
      });
    }
    Buffer gradient = context_.allocate(hidden.rows, hidden.cols);
    kernels::fill(compute, loss_scale / static_cast<float>(samples * length * hidden.cols),
                  gradient);
    visit({2, true, true},
          [&] { gradient = norm_->backward(hidden, norm_->forward(hidden), std::move(gradient)); });
    for (int unit = 1; unit >= 0; --unit) {
      visit({unit, true, true}, [&] {
        gradient = blocks_[unit]->backward(batch, std::move(saved[unit]), std::move(gradient));
      });
    }
    store_->finish_gradients();
    store_->update({.lr = 1, .gradient_scale = 1 / loss_scale});
  }

  /// Adds the weights that this rank owns, times `sign`.
  void add_weights(double sign, Weights& weights) const {
    device->synchronize();
    for (const auto& [tensor, box, values, space] : store_->owned_segments(Field::master)) {
      std::vector<float> copy(box.size());
      context_.compute.transfer(values, Tensor::over(copy.data(), DType::fp32, box.rows, box.cols));
      context_.compute.synchronize();
      std::vector<double>& whole = weights[tensor.name];
      whole.resize(tensor.size());
      for (int64_t i = 0; i < box.size(); ++i) {
        whole[(box.row + i / box.cols) * tensor.cols() + box.col + i % box.cols] += sign * copy[i];
      }
    }
  }

 private:
  template <class Work>
  void visit(const Visit& visit, const Work& work) {
    store_->acquire(visit);
    work();
    store_->release(visit);
  }

  Buffer embeddings(const MicroBatch& batch, uint64_t seed) const {
    const int64_t hidden = options_.config.hidden;
    const Buffer drawn = context_.compute.allocate(DType::fp32, context_.rows.own_rows, hidden);
    const int64_t first_row = batch.first_sample * length + context_.rows.first_own_row;
    kernels::fill_normal(
        context_.compute,
        {.seed = seed, .deviation = 1, .first_index = first_row * hidden, .index_stride = hidden},
        drawn);
    Buffer rounded = context_.allocate(drawn.rows, drawn.cols);
    kernels::copy(context_.compute, drawn, rounded);
    return rounded;
  }

  EngineOptions options_;
  ModelContext context_;
  RopeTables rope_tables_;
  ParameterTable table_;
  std::vector<std::unique_ptr<Block>> blocks_;
  std::optional<NormLayer> norm_;
  std::optional<ChunkStore> store_;
};

Weights change_in_two_steps(const Layout& layout, DType precision, int rank, Network& links) {
  Trunk trunk(layout, precision, rank, links);
  Weights change;
  trunk.add_weights(-1, change);
  trunk.step(1);
  trunk.step(2);
  trunk.add_weights(1, change);
  return change;
}

TEST_CASE("two steps of a bare trunk equal one rank's") {
  const DType precision = GENERATE(DType::fp32, DType::fp16);
  const Layout layout =
      GENERATE(Layout{.data = 4}, Layout{.data = 4, .expert = 2}, Layout{.data = 4, .expert = 4},
               Layout{.data = 2, .tensor = 2, .expert_tensor = 2},
               Layout{.data = 2, .tensor = 2, .expert = 2, .expert_tensor = 2});
  CountingNetwork alone(0);  // Groups of one need no network.
  const Weights expected = change_in_two_steps({}, precision, 0, alone);
  Weights actual = change_in_two_steps(layout, precision, world->rank(), *network);
  REQUIRE(expected.size() == 2 * (2 + 4 + 1 + 5 * 3) + 1);

  for (const auto& [name, change] : expected) {
    std::vector<double>& found = actual[name];
    found.resize(change.size());
    world->sum(found);
    double distance = 0;
    double size = 0;
    for (size_t i = 0; i < change.size(); ++i) {
      distance = std::hypot(distance, found[i] - change[i]);
      size = std::hypot(size, change[i]);
    }
    CAPTURE(name, name_of(precision), layout.expert, layout.expert_tensor);
    CHECK(distance / size <= (precision == DType::fp32 ? 1e-4 : 1e-2));
  }
}

}  // namespace
}  // namespace weft
