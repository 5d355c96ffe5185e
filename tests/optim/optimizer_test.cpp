#include "optim/optimizer.h"
#include "optim/learning_rate.h"
#include "tests/support/catch.h"

namespace weft {

TEST_CASE("the rate warms up, peaks and decays towards the least rate") {
  OptimizerOptions options{.lr = 1, .min_lr = 0.2, .warmup_steps = {4}, .decay_steps = {2}};
  options.schedule = GENERATE(LrSchedule::linear, LrSchedule::cosine, LrSchedule::wsd);
  CHECK(learning_rate(options, 1, 12) == 0.25);
  CHECK(learning_rate(options, 4, 12) == 1);
  CHECK(learning_rate(options, 5, 12) == Approx(1));
  CHECK(learning_rate(options, 9, 12) == Approx(options.schedule == LrSchedule::wsd ? 1 : 0.6));
  CHECK(learning_rate(options, 12, 12) > 0.22);

  options.warmup_steps = {};
  CHECK(learning_rate(options, 1, 12) == 1);
}

TEST_CASE("a run of one step learns at the full rate") {
  CHECK(learning_rate({.lr = 0.5, .schedule = LrSchedule::cosine}, 1, 1) == 0.5);
}

TEST_CASE("the loss scale halves on overflow and doubles after many good steps") {
  Optimizer optimizer({.clip_norm = 0, .loss_scale = 4}, DType::fp16);
  CHECK(optimizer.next_update(1, 1).gradient_scale == 0.25F);
  REQUIRE(optimizer.back_off());
  CHECK(optimizer.counters().updates == 1);
  for (int64_t step = 1; step < Optimizer::steps_between_doublings; ++step) {
    optimizer.next_update(1, 1);
  }
  CHECK(optimizer.next_update(1, 1).gradient_scale == 0.5F);
  CHECK(optimizer.counters().loss_scale == 4);

  CHECK(optimizer.back_off());
  CHECK(optimizer.back_off());
  CHECK_FALSE(optimizer.back_off());
}

TEST_CASE("only fp16 has a loss scale") {
  Optimizer optimizer({.loss_scale = 64}, DType::bf16);
  optimizer.restore({.updates = 7, .loss_scale = 32}, true);
  CHECK(optimizer.counters().loss_scale == 1);
  CHECK_FALSE(optimizer.back_off());
  CHECK(optimizer.next_update(1, 4).count == 8);
}

}  // namespace weft
