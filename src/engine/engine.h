#pragma once

#include <limits>
#include <map>

#include "engine/batch_ids.h"
#include "engine/executor.h"
#include "engine/pair_margins.h"
#include "model/heads/objective.h"
#include "model/moe/expert_pool.h"
#include "optim/rules.h"

namespace weft {

/// Returns the multiple to which a varying number of rows is rounded, if it can reach `most_rows`.
/// GPU kernels work in tiles of 128 rows, but small batches would lose too much to those.
inline int64_t tile_for(int64_t most_rows) { return most_rows >= 1024 ? 128 : 8; }

struct EngineOptions {
  ModelConfig config;
  Layout layout;
  DType precision = DType::fp32;
  bool fp8 = false;  ///< Whether the blocks' GEMMs use fp8. `precision` is then bf16.
  bool fp32_residual = false;
  int64_t sequence_length = 0;
  int64_t micro_batch = 1;
  int64_t micro_batches = 1;  ///< The most that a data-parallel rank runs in a step.
  /// If unset, the micro-batches are all full. See set_global_batch().
  std::optional<int64_t> global_batch;
  /// Whether the batches of training, and those of validation, are packed.
  bool packs = false;
  bool packs_validation = false;
  bool document_mask = false;
  /// How many sequences of up to `sequence_length` a sample has. Several need packs.
  int64_t sample_sequences = 1;
  uint64_t seed = 0;
  MemoryOptions memory;
  UpdateRules rules = update_rules({.name = "sgd"});  ///< The default keeps no state.
  bool trains = true;
  bool audits = false;              ///< Whether updates keep checksums of the optimizer's state.
  int64_t layer_metrics_every = 0;  ///< Steps between measurements of the layers' norms, or 0.
  /// How many chunks stay on the device instead of being offloaded. See fit_memory().
  int64_t device_chunks = std::numeric_limits<int64_t>::max();
  /// The size of the ExpertPool, which expert parallelism uses. See fit_memory().
  std::optional<int64_t> expert_pool_bytes;
  bool has_room_for_fp8_weights = true;  ///< See fit_memory().
  bool has_room_for_pairs = true;
  /// Coefficients of the routers' losses.
  double balance_loss = 0;
  double z_loss = 0;
  double logit_z_loss = 0;               ///< The coefficient of the head's z-loss.
  Tensor router_logits;                  ///< See ModelContext.
  double bias_rate = 0;                  ///< See balancing_bias.h.
  std::optional<float> preference_beta;  ///< It is set if the samples are preference pairs.
  std::shared_ptr<const Objective> objective = std::make_shared<Objective>();

  DType residual_dtype() const { return fp32_residual ? DType::fp32 : precision; }
  /// The number of full-length samples that a micro-batch holds.
  int64_t full_samples() const { return std::max<int64_t>(micro_batch / sample_sequences, 1); }
  int64_t samples_per_rank() const { return full_samples() * micro_batches; }
  int64_t samples_per_step() const {
    return global_batch.value_or(samples_per_rank() * layout.data);
  }
  /// Also sets `micro_batches`, so call it after changing the layout or the micro-batch.
  void set_global_batch(int64_t samples);
  PackLimits pack_limits() const;
  /// The rows of training's largest micro-batch.
  RowLayout full_rows(const Mesh& mesh) const {
    return packs ? RowLayout(mesh, 1, pack_limits().tokens)
                 : RowLayout(mesh, micro_batch, sequence_length);
  }
  BatchShare share(int data_rank) const;

  /// Caching the fp8 casts takes 2 bytes per weight, so it is off if the deck trades much speed
  /// for memory.
  bool keeps_fp8_weights() const {
    return fp8 && trains && micro_batches > 1 && has_room_for_fp8_weights && memory.zero < 3 &&
           memory.placement == Placement::device && memory.recompute != Recompute::full;
  }
  /// The casts of frozen weights last for the whole run, so they are kept wherever those stay
  /// whole.
  bool keeps_frozen_fp8_weights() const {
    return fp8 && !config.frozen.empty() && has_room_for_fp8_weights &&
           (memory.zero < 3 || layout.data * layout.context == 1) &&
           memory.placement == Placement::device;
  }

  /// From ZeRO 2 on, a gradient may be reduced after every micro-batch. Under full recomputation,
  /// the operands would take more memory than the activations.
  bool postpones_expert_gradients() const {
    return memory.zero < 2 && memory.recompute != Recompute::full;
  }
  /// Pairing takes memory, and pays only on a GPU, where an expert has so few rows that reading and
  /// writing its gradient takes longer than the product. It changes the order of sums, so a
  /// deterministic run does not let free memory decide on it.
  bool pairs_expert_gradients(const DeviceOptions& device) const;
};

/// Refuses a micro-batch whose size fp8 does not take. A pack is always rounded up to suit.
void require_fp8_rows(const RowLayout& rows);

/// Collective. `options` must outlive the result.
ModelContext make_context(const EngineOptions& options, int rank, Device& device, Network& network,
                          ExpertPool* expert_pool = nullptr);

using NamedValues = std::map<std::string, double>;

/// One rank's part of a sum over all ranks.
struct PassSums {
  NamedValues named;  ///< The Sums to which this rank's layers added.
  double gradient_squares = 0;
  std::vector<int64_t> expert_loads;  ///< [layers, experts]: the rows that chose each.
  std::vector<float> margins;         ///< Those of the batch's preference pairs, on the last stage.
};

/// One rank's part of the model and its state, which turns batches into losses and gradients. On a
/// dry device with a counting network, it runs the same steps without touching any data.
class Engine {
 public:
  /// Collective.
  Engine(EngineOptions options, int rank, Device& device, Network& network);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  const EngineOptions& options() const { return options_; }
  const Mesh& mesh() const { return context_.mesh; }
  Device& device() const { return context_.compute.device(); }
  ChunkStore& store() { return store_; }
  /// Only an engine for preference pairs has these.
  ReferenceMargins& references() { return pairs_.value().references(); }
  const ExpertPool* expert_pool() const { return expert_pool_.get(); }

  /// Leaves the gradient of the scaled, summed losses in the store. `batch` holds this
  /// data-parallel rank's samples. Without offload or expert parallelism, a step waits for the
  /// device only at the end of this call.
  PassSums compute_gradients(const Batch& batch, int64_t step, const GradientScales& scales);

  /// Sets, or removes, an observer of the passes of compute_gradients().
  void observe(UnitObserver observer) { observer_ = std::move(observer); }

  /// Runs only the forward pass, without dropout. The optional `logits` receives the logits of one
  /// micro-batch after another, as MicroBatch describes them.
  PassSums score(const Batch& batch, const Tensor& logits = {});

  /// Like score(), for a packed batch. Returns this rank's part of the summed cross-entropy of each
  /// of its sequences, in order. The parts of the ranks that share the batch add up to the whole.
  std::vector<double> sequence_losses(const Batch& batch);

 private:
  std::vector<MicroBatch> upload(const Batch& batch, const MicroBatch& common);
  PassSums download_sums();

  EngineOptions options_;
  std::unique_ptr<ExpertPool> expert_pool_;
  ModelContext context_;
  PipelineRanks pipeline_;
  Model model_;
  ChunkStore store_;
  BatchIds ids_;
  UnitObserver observer_;
  Sums sums_;
  Buffer staged_sums_;
  std::optional<PairMargins> pairs_;
  Buffer expert_loads_;  ///< These two exist only when a model with experts is trained.
  Buffer staged_loads_;
};

}  // namespace weft
