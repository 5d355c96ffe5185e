#include "checkpoint/retention.h"

#include <cmath>
#include <functional>
#include <random>

#include "tests/support/catch.h"

namespace weft {
namespace {

using Curve = std::function<double(double step)>;
using Steps = std::vector<int64_t>;

/// The checkpoints that a run is left with, newest first. Its history passes through each save.
Steps kept_after(int64_t steps, int64_t every, double noise, const Curve& loss,
                 const Curve& valid_loss = {}, unsigned seed = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<double> normal;
  std::vector<PublishedCheckpoint> published;
  LossHistory history;
  for (int64_t step = 1; step <= steps; ++step) {
    const auto at = static_cast<double>(step);
    history.add_training_loss(step, loss(at) + noise * normal(random));
    if (step % every != 0) continue;
    if (valid_loss) history.add_validation_loss("set", step, valid_loss(at));
    CheckpointState state;
    history.record_in(state);
    history = LossHistory::of(state);
    published.insert(published.begin(), {step, "no such folder"});
    for (const PublishedCheckpoint& old : expendable_checkpoints(published, {}, state)) {
      std::erase_if(published, [&](const auto& one) { return one.step == old.step; });
    }
  }
  Steps kept;
  kept.reserve(published.size());
  for (const PublishedCheckpoint& checkpoint : published) kept.push_back(checkpoint.step);
  return kept;
}

double falling(double step) { return 2 + 8 / std::sqrt(step); }

TEST_CASE("a healthy run keeps only its newest checkpoints") {
  const double noise = GENERATE(0.0, 0.02, 0.3);
  const unsigned seed = GENERATE(range(0U, 5U));
  const Curve spiking = [](double step) { return step == 1000 ? 30 : falling(step); };
  for (const Curve& loss : {Curve(falling), spiking, Curve([](double) { return 3; })}) {
    CHECK(kept_after(3000, 100, noise, loss, {}, seed) == Steps{3000, 2900, 2800});
  }
}

TEST_CASE("the last checkpoint before a lasting rise stays") {
  const Curve jump = [](double step) { return step > 1050 ? 7 : falling(step); };
  CHECK(kept_after(3000, 100, 0.1, jump) == Steps{3000, 2900, 2800, 1000});
  // The loss of step 1050 is that of the weights after step 1049.
  CHECK(kept_after(1060, 1, 0.01, jump) == Steps{1060, 1059, 1058, 1049});

  const Curve creep = [](double step) { return falling(step) + std::max(step - 1000, 0.0) / 500; };
  const Steps kept = kept_after(3000, 100, 0.05, creep);
  CHECK(kept.back() == Approx(1000).margin(100));
  CHECK(kept.size() <= 6);
}

TEST_CASE("a divergence is noticed after a change to harder data") {
  const Curve loss = [](double step) { return step > 2050 ? 9 : step > 550 ? 4 : falling(step); };
  CHECK(kept_after(3000, 100, 0.05, loss) == Steps{3000, 2900, 2800, 2000, 500});
}

TEST_CASE("the best validated checkpoint stays") {
  const Curve overfitting = [](double step) { return 2 + std::abs(step - 700) / 1000; };
  CHECK(kept_after(2000, 100, 0.05, falling, overfitting) == Steps{2000, 1900, 1800, 700});
  CHECK(kept_after(2000, 100, 0.05, falling, falling) == Steps{2000, 1900, 1800});
}

}  // namespace
}  // namespace weft
