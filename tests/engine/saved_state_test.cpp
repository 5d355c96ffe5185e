#include "engine/saved_state.h"

#include <map>
#include <set>

#include "architecture/inventory.h"
#include "checkpoint/owned_values.h"
#include "hub/config_text.h"
#include "parallel/counting_network.h"
#include "tests/hub/tiny_model.h"
#include "tests/support/catch.h"
#include "tests/support/toy_rule.h"

namespace weft {
namespace {

EngineOptions toy_options() {
  return {.config = parse_model_config(testing::tiny_config()),
          .sequence_length = 4,
          .rules = testing::toy_rules({})};
}

/// A checkpoint of these tensors, whose values are exact in bf16.
testing::PatternSource checkpoint_of(const std::vector<NamedTensor>& tensors) {
  testing::PatternSource source(testing::tiny_config());
  source.entries.clear();
  for (const auto& [name, shape] : tensors)
    source.entries[name] = {shape, std::ssize(source.entries)};
  return source;
}

TEST_CASE("a checkpoint has the state that each tensor's rule declares") {
  const EngineOptions options = toy_options();
  std::map<std::string, std::set<std::string>> prefixes;
  for (const NamedTensor& tensor : checkpoint_tensors(options)) {
    const size_t slash = tensor.name.rfind('/');
    prefixes[tensor.name.substr(slash + 1)].insert(tensor.name.substr(0, slash));
  }
  const std::set<std::string> adamw{"model", "optimizer/exp_avg", "optimizer/exp_avg_sq"};
  const std::set<std::string> toy{"model", "optimizer/gradient_sum"};
  for (const NamedTensor& tensor : named_tensors(options.config)) {
    CHECK(prefixes.at(tensor.name) == (tensor.name.ends_with("_proj.weight") ? toy : adamw));
  }
  const int64_t matrices = 4 * 4 * 4 + 3 * 4 * 6;
  CHECK(checkpoint_bytes(options) == 4 * (3 * parameter_count(options.config) - matrices));
}

TEST_CASE("declared state is restored, and saved again in fp32") {
  EngineOptions options = toy_options();
  options.device_chunks = GENERATE(0, 100);
  Device device;
  CountingNetwork network(0);
  Engine engine(options, 0, device, network);
  testing::PatternSource checkpoint = checkpoint_of(checkpoint_tensors(options));
  REQUIRE(restore_moments(engine, &checkpoint));
  device.synchronize();

  std::vector<Segment> segments = checkpoint_segments(engine);
  REQUIRE(segments.size() == checkpoint.entries.size());
  std::erase_if(segments, [](const Segment& one) { return one.tensor.name.starts_with("model/"); });
  for (const auto& [tensor, box, values, space] : segments) {
    std::vector<float> saved(box.size());
    checkpoint::copy_to_host(&device.compute(), {.values = values, .space = space},
                             Tensor::over(saved.data(), DType::fp32, box.rows, box.cols));
    device.synchronize();
    CHECK(saved == testing::values_of(checkpoint, tensor.name, box));
  }

  options.rules = update_rules({});
  testing::PatternSource of_adamw = checkpoint_of(checkpoint_tensors(options));
  CHECK_FALSE(restore_moments(engine, &of_adamw));
}

}  // namespace
}  // namespace weft
