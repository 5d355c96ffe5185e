// One training step. Start reading here.
#pragma once

#include "engine/engine.h"
#include "engine/layer_norms.h"
#include "optim/optimizer.h"
#include "parallel/world.h"

namespace weft {

/// The size of a batch.
struct BatchCounts {
  int64_t tokens = 0;    ///< Padding is not counted.
  int64_t labelled = 0;  ///< The number of terms in the loss.
  int64_t samples = 0;   ///< Empty samples are not counted.
  /// How many ranks have something to tell the others. It is sent along with the counts, so that an
  /// uneventful step needs no further call to find that out.
  int64_t alerts = 0;
  int64_t squared_lengths = 0;  ///< The sum over all sequences.

  void add(const Batch& batch);
  /// The mean length of the sequence that a token is in, which sets the cost of attention.
  int64_t typical_length() const { return squared_lengths / std::max<int64_t>(tokens, 1); }
};

/// Collective. Turns the counts of each rank's samples into those of the global batch.
BatchCounts sum_counts(World& world, const Layout& layout, const BatchCounts& own);

/// Refuses a batch with a token type for which the model has no embedding.
void check_token_types(const ModelConfig& config, const Batch& batch);

/// Returns the factors that seed the backward pass. Every term of a loss has the same weight,
/// whichever rank and micro-batch it is in.
GradientScales gradient_scales(const BatchCounts& counts, double loss_scale,
                               const EngineOptions& options);

/// Collective. Turns each rank's sums into the metrics of the global batch: the mean of each named
/// sum that some rank has, "grad_norm", and "expert_load_max" if the experts' loads were counted.
/// The optional `expert_loads` receives those loads.
NamedValues sum_metrics(World& world, const EngineOptions& options, const PassSums& own,
                        const BatchCounts& counts, std::vector<double>* expert_loads = nullptr);

/// A loss or a gradient is not finite, which may mean that the weights are ruined.
class NotFinite : public AgreedError {
 public:
  explicit NotFinite(const std::string& message) : AgreedError(ExitCode::failed, message) {}
};

/// The result of a step, which is the same on every rank.
struct StepResult {
  NamedValues metrics{{"loss", 0}, {"grad_norm", 0}};
  double loss_scale = 1;  ///< The loss scale that this step used.
  bool skipped = false;
  bool is_spike = false;   ///< Whether it was skipped because of optimizer.spike-sigma.
  LayerNorms layer_norms;  ///< Empty unless they were due.
};

/// Collective. `batch` is this data-parallel rank's part of the global batch that `counts`
/// describes. It returns while the device is still updating the weights. If the loss or gradient is
/// not finite and a smaller loss scale cannot help, it throws NotFinite and changes no weight.
StepResult take_step(World& world, Engine& engine, Optimizer& optimizer, const Batch& batch,
                     const BatchCounts& counts, int64_t step, double lr);

}  // namespace weft
