// Tests an objective that weighs each token by its whole sample's log-probability, as DPO does.
#include <cmath>
#include <numeric>

#include "architecture/inventory.h"
#include "engine/step.h"
#include "hub/config_text.h"
#include "memory/fillers.h"
#include "tests/support/catch.h"
#include "tests/support/four_ranks.h"

namespace weft {
namespace {

using namespace four_ranks;

constexpr int64_t samples = 4;
constexpr int64_t length = 6;

const char* const llama = R"({"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 16,
    "num_attention_heads": 4, "intermediate_size": 32, "vocab_size": 11, "initializer_range": 0.2})";

std::vector<float> downloaded(const Tensor& values) {
  std::vector<float> copy(values.size());
  device->compute().transfer(values,
                             Tensor::over(copy.data(), DType::fp32, values.rows, values.cols));
  device->compute().synchronize();
  return copy;
}

/// A sample's loss is half the square of its summed cross-entropy. By the chain rule, that sum is
/// the weight of each of its tokens.
class SquaredSampleLoss final : public Objective {
  bool weighs_rows() const override { return true; }

  void apply(const ModelContext& context, const MicroBatch& batch, const Tensor& losses,
             const Tensor& weights) const override {
    Objective::apply(context, batch, losses, {});
    std::vector<float> rows = downloaded(losses);
    for (auto first = rows.begin(); first != rows.end(); first += length) {
      std::fill_n(first, length, std::accumulate(first, first + length, 0.0F));
    }
    context.compute.transfer(Tensor::over(rows.data(), DType::fp32, 1, weights.cols), weights);
    context.compute.synchronize();
  }
};

struct Pass {
  double loss = 0;
  std::vector<float> gradient;  ///< The elements that this rank owns.
};

/// Labels one sample of the global batch, or all if `labelled` is -1.
Pass run_pass(const EngineOptions& options, int64_t labelled) {
  Engine engine(options, world->rank(), *device, *network);
  engine.store().fill(Field::master,
                      random_filler(device->compute(), 0, tensor_specs(options.config)));
  engine.store().share_weights();
  Batch batch = full_batch(options, engine.mesh().data_rank());
  for (const int64_t sample : batch.deal.samples) {
    for (int64_t position = 0; position < length; ++position) {
      const bool has_label = position >= sample && (labelled < 0 || sample == labelled);
      batch.tokens.push_back(narrow<int32_t>((3 * sample + position) % 11));
      batch.labels.push_back(has_label ? narrow<int32_t>((sample + 5 * position) % 11) : no_label);
    }
  }
  const PassSums sums = engine.compute_gradients(batch, 1, {.task = 0.5F});
  Pass pass{sum_metrics(*world, options, sums, {.labelled = 1}).at("loss")};
  device->synchronize();
  for (const Segment& segment : engine.store().owned_segments(Field::gradient)) {
    for (const float value : downloaded(segment.values)) pass.gradient.push_back(value);
  }
  return pass;
}

TEST_CASE("an objective's weights give the chain rule's gradient") {
  const Layout layout = GENERATE(Layout{.tensor = 4}, Layout{.pipeline = 2, .data = 2});
  const EngineOptions plain{.config = parse_model_config(llama),
                            .layout = layout,
                            .sequence_length = length,
                            .micro_batch = 2,
                            .micro_batches = samples / 2 / layout.data};
  EngineOptions squared = plain;
  squared.objective = std::make_shared<SquaredSampleLoss>();
  const Pass actual = run_pass(squared, -1);

  double loss = 0;
  std::vector<double> expected(actual.gradient.size());
  for (int64_t sample = 0; sample < samples; ++sample) {
    const Pass alone = run_pass(plain, sample);
    loss += alone.loss;
    for (size_t i = 0; i < expected.size(); ++i) expected[i] += alone.loss * alone.gradient[i];
  }
  double distance = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    distance = std::hypot(distance, actual.gradient[i] - expected[i]);
    size = std::hypot(size, expected[i]);
  }
  CHECK(actual.loss == Approx(loss).epsilon(1e-6));
  CHECK(size > 1);
  CHECK(distance / size < 1e-5);
}

}  // namespace
}  // namespace weft
