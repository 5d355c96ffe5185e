// Tests the layers on a whole model and one rank, without a deck or an engine.
#include <cmath>
#include <map>
#include <numeric>

#include "architecture/inventory.h"
#include "engine/engine.h"
#include "hub/config_text.h"
#include "memory/fillers.h"
#include "parallel/counting_network.h"
#include "tests/support/catch.h"

namespace weft {
namespace {

constexpr int64_t token_count = 16;

const char* const gpt2 = R"({"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 2,
    "n_positions": 16, "vocab_size": 11, "initializer_range": 0.3})";
const char* const deepseek = R"({"model_type": "deepseek", "num_hidden_layers": 1,
    "hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "attention_dropout": 0.2,
    "moe_intermediate_size": 16, "n_routed_experts": 4, "n_shared_experts": 1,
    "num_experts_per_tok": 2, "vocab_size": 11, "initializer_range": 0.3})";

using Tensors = std::map<std::string, std::vector<float>>;

struct Pass {
  double loss = 0;
  Tensors gradients;
};

struct Variation {
  Tensors shifts;         ///< These are added to the initial weights.
  bool packs = false;     ///< Whether the one sample is a pack of two.
  int micro_batches = 1;  ///< They have the same tokens, and each its own dropout.
  bool pairs = false;     ///< Whether experts add two micro-batches' weight gradients at once.
};

Stream& stream() {
  static Device device({.deterministic = true});
  return device.compute();
}

template <class Value>
void transfer(std::vector<Value>& host, const Tensor& tensor, bool uploads) {
  const Tensor view = Tensor::over(host.data(), tensor.dtype, tensor.rows, tensor.cols);
  uploads ? stream().transfer(view, tensor) : stream().transfer(tensor, view);
  stream().synchronize();
}

Buffer ids_of(std::vector<int32_t> ids) {
  Buffer buffer = stream().allocate(DType::i32, 1, std::ssize(ids));
  transfer(ids, buffer, /*uploads=*/true);
  return buffer;
}

std::vector<float> values_of(const Tensor& tensor) {
  std::vector<float> values(tensor.size());
  transfer(values, tensor, /*uploads=*/false);
  return values;
}

/// Returns the index in its whole tensor of one element of a segment.
size_t index_in(const Segment& segment, size_t element) {
  const Box& box = segment.box;
  return (box.row + element / box.cols) * segment.tensor.cols() + box.col + element % box.cols;
}

/// One forward and backward pass over the same tokens, whatever the options.
Pass run_pass(const EngineOptions& options, const Variation& variation = {}) {
  CountingNetwork network(0);
  ModelContext context = make_context(options, 0, stream().device(), network);
  context.pairs_expert_gradients = variation.pairs;
  const Model model(context);
  ChunkStore store(model.parameters().units(), {.dtype = options.precision, .rules = options.rules},
                   stream().device(), network, context.mesh);
  const SegmentFiller draw = random_filler(stream(), 0, tensor_specs(options.config));
  store.fill(Field::master, [&](const ParameterSpec& spec, const Segment& segment) {
    draw(spec, segment);
    const auto shift = variation.shifts.find(segment.tensor.name);
    if (shift == variation.shifts.end()) return;
    std::vector<float> values = values_of(segment.values);
    for (size_t i = 0; i < values.size(); ++i) values[i] += shift->second[index_in(segment, i)];
    transfer(values, segment.values, /*uploads=*/true);
  });
  store.share_weights();

  const Buffer tokens = ids_of({3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3});
  const Buffer labels = ids_of({2, 7, 1, 8, 2, 8, 1, 8, 2, 8, 4, 5, 9, 0, 4, 5});
  const EvenPlaces even(context);
  const Buffer positions = ids_of({0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7});
  const Buffer samples = ids_of({0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1});
  const Buffer starts = ids_of({0, 8, 16, 16});
  const std::vector<int32_t> host_starts{0, 8, 16};
  const Buffer numbers = ids_of({0, 1});
  const RowPlaces pack{.positions = positions,
                       .samples = samples,
                       .starts = starts,
                       .all_numbers = samples,
                       .segment_starts = starts,
                       .host_segment_starts = host_starts,
                       .segment_numbers = numbers,
                       .segments = samples,
                       .numbers = samples};
  Sums sums(stream());
  sums.clear(stream());
  MicroBatch batch{.tokens = tokens,
                   .labels = labels,
                   .places = variation.packs ? pack : RowPlaces(even),
                   .scales = {.task = 1, .balance = 1},
                   .objective = options.objective.get(),
                   .sums = &sums};

  for (int later = variation.micro_batches - 1; later >= 0; --later) {
    batch.step = batch.later_micro_batches = later;
    Buffer flowing;
    std::vector<std::unique_ptr<Unit::Saved>> saved;
    for (const int unit : model.units_of(0)) {
      store.acquire({.unit = unit});
      Unit::Result result = model.unit(unit).forward(batch, std::move(flowing));
      flowing = std::move(result.output);
      saved.push_back(std::move(result.saved));
      store.release({.unit = unit});
    }
    for (int unit = narrow(std::ssize(saved)) - 1; unit >= 0; --unit) {
      const Visit visit{.unit = unit, .backward = true, .last_micro_batch = later == 0};
      store.acquire(visit);
      flowing = model.unit(unit).backward(batch, std::move(saved[unit]), std::move(flowing));
      store.release(visit);
    }
  }
  store.finish_gradients();

  std::vector<double> loss(1);
  transfer(loss, sums["loss"], /*uploads=*/false);
  Pass pass{.loss = loss[0]};
  for (const Segment& segment : store.owned_segments(Field::gradient)) {
    std::vector<float>& whole = pass.gradients[segment.tensor.name];
    whole.resize(segment.tensor.size());
    const std::vector<float> values = values_of(segment.values);
    for (size_t i = 0; i < values.size(); ++i) whole[index_in(segment, i)] = values[i];
  }
  return pass;
}

EngineOptions options_of(const char* config) {
  return {
      .config = parse_model_config(config), .sequence_length = token_count / 2, .micro_batch = 2};
}

double norm_of(const std::vector<float>& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

TEST_CASE("with norms after the branches, each gradient is the slope of the loss") {
  EngineOptions options = options_of(gpt2);
  options.config.names.attention_output_norm = "post_attention_norm";
  options.config.names.mlp_output_norm = "post_mlp_norm";
  options.config.post_norm = GENERATE(false, true);
  options.config.residual_dropout = GENERATE(0.0F, 0.2F);
  const Pass pass = run_pass(options);
  REQUIRE(pass.gradients.contains("transformer.h.0.post_mlp_norm.weight"));

  constexpr double step = 3e-3;
  for (const auto& entry : pass.gradients) {
    const double slope = norm_of(entry.second);
    const auto loss_after = [&](double distance) {
      Variation variation{.shifts = {entry}};
      for (float& value : variation.shifts[entry.first])
        value *= static_cast<float>(distance / slope);
      return run_pass(options, variation).loss;
    };
    CAPTURE(entry.first);
    CHECK((loss_after(step) - loss_after(-step)) / (2 * step) == Approx(slope).epsilon(2e-3));
  }
  for (const Recompute recompute : {Recompute::selective, Recompute::full}) {
    options.memory.recompute = recompute;
    CHECK(run_pass(options).gradients == pass.gradients);
  }
}

TEST_CASE("freezing some tensors changes no other gradient") {
  EngineOptions options = options_of(GENERATE(gpt2, deepseek));
  const std::string pattern = GENERATE("mlp.", "attn.", "bias", "weight", "ln_", "norm", "wte");
  Pass expected = run_pass(options);
  for (const NamedTensor& tensor : named_tensors(options.config)) {
    if (tensor.name.find(pattern) == std::string::npos) continue;
    options.config.frozen.insert(tensor.name);
    expected.gradients.erase(tensor.name);
  }
  const Pass actual = run_pass(options);
  CAPTURE(pattern);
  CHECK(actual.loss == expected.loss);
  CHECK(actual.gradients == expected.gradients);
}

TEST_CASE("pairing experts' weight gradients changes only the order of their sums") {
  EngineOptions options = options_of(deepseek);
  options.precision = DType::bf16;
  options.fp8 = GENERATE(false, true) && kernels::can_multiply_fp8(stream().device());
  const int count = GENERATE(2, 3);
  const Pass expected = run_pass(options, {.micro_batches = count});
  Pass actual = run_pass(options, {.micro_batches = count, .pairs = true});
  for (const auto& [name, gradient] : expected.gradients) {
    std::vector<float>& difference = actual.gradients.at(name);
    std::ranges::transform(difference, gradient, difference.begin(), std::minus<>());
    CAPTURE(name, count, options.fp8);
    CHECK(norm_of(difference) <= 1e-6 * norm_of(gradient));
  }
}

TEST_CASE("a pack has the loss and gradients of its samples, with the same dropout") {
  EngineOptions options = options_of(GENERATE(gpt2, deepseek));
  const Pass expected = run_pass(options);
  options.sequence_length = token_count;
  options.micro_batch = 1;
  Pass actual = run_pass(options, {.packs = true});
  CHECK(actual.loss == Approx(expected.loss).epsilon(1e-6));
  for (const auto& [name, gradient] : expected.gradients) {
    std::vector<float>& difference = actual.gradients.at(name);
    std::ranges::transform(difference, gradient, difference.begin(), std::minus<>());
    CAPTURE(name);
    CHECK(norm_of(difference) <= 1e-5 * norm_of(gradient));
  }
}

}  // namespace
}  // namespace weft
