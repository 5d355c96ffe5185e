// The order of start-up on four ranks: connect, then measure the free memory, then reserve it.
#include <functional>
#include <memory>
#include <utility>

#include "engine/memory_plan.h"
#include "hub/config_text.h"
#include "tests/support/catch.h"
#include "tests/support/four_ranks.h"

namespace weft {
namespace {

using namespace four_ranks;

const char* const tied_moe = R"({"model_type": "deepseek", "num_hidden_layers": 4,
    "hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 1, "intermediate_size": 32,
    "moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 1, "vocab_size": 8,
    "tie_word_embeddings": true})";

EngineOptions options_for(const Layout& layout) {
  return {.config = parse_model_config(tied_moe), .layout = layout, .sequence_length = 8};
}

/// Calls `on_link` where NCCL would allocate the buffers for point-to-point messages.
class LinkWatcher final : public CountingNetwork {
 public:
  explicit LinkWatcher(std::function<void()> on_link)
      : CountingNetwork(world->rank()), on_link_(std::move(on_link)) {}

 private:
  void link(Communicator& /*communicator*/, Links /*links*/) override { on_link_(); }

  std::function<void()> on_link_;
};

TEST_CASE("every connection that a step uses is made before memory is reserved") {
  EngineOptions options = options_for(GENERATE(
      Layout{.data = 4, .expert = 4}, Layout{.pipeline = 4}, Layout{.context = 2, .tensor = 2},
      Layout{.pipeline = 2, .tensor = 2, .expert_tensor = 2}));
  Arena& arena = device->arena(Space::device);
  arena.reserve(0);
  int links = 0;
  LinkWatcher watched([&] {
    CHECK(arena.slab_count() == 0);
    ++links;
  });
  reserve_memory(*world, *device, watched, options, {});
  CHECK(links > 0);
  CHECK(arena.slab_count() == 1);

  const size_t connections = watched.connections().size();
  Device dry_device({.dry = true});
  dry_run(options, {.validates = true}, world->rank(), dry_device, watched);
  CHECK(watched.connections().size() == connections);
}

TEST_CASE("a run is planned within the memory that its connections leave") {
  EngineOptions options = options_for({.data = 4, .expert = 4});
  LinkWatcher greedy([&] { options.memory.limit_bytes = 1; });
  CHECK_THROWS_WITH(reserve_memory(*world, *device, greedy, options, {}),
                    ContainsSubstring("of device memory"));
}

}  // namespace
}  // namespace weft
