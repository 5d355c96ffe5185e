#pragma once

#include <limits>

#include "data/batch.h"
#include "train/executor.h"

namespace weft {

struct EngineOptions {
  ModelConfig config;
  Layout layout;
  DType precision = DType::fp32;
  int64_t sequence_length = 0;
  int64_t micro_batch = 1;
  int64_t micro_batches = 1;  ///< In one step, on each data-parallel rank.
  uint64_t seed = 0;
  MemoryOptions memory;
  int moments = 0;
  bool trains = true;
  /// How many chunks rest on the device; see fit_memory().
  int64_t device_chunks = std::numeric_limits<int64_t>::max();

  int64_t samples_per_rank() const { return micro_batch * micro_batches; }
};

/// One rank's part of a sum over all ranks.
struct PassSums {
  double loss = 0;
  double gradient_squares = 0;
};

/// One rank's share of the model and its state, which turns batches into losses and gradients.
/// On a dry device and a counting network, it does the same without touching any data.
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

  /// Leaves the gradient of `gradient_scale` times the summed loss in the store. `batch` is this
  /// data-parallel rank's samples. The one place where a step waits for the device.
  PassSums compute_gradients(const Batch& batch, int64_t step, float gradient_scale);

  /// This rank's part of the summed loss.
  /// The optional `logits` receives each micro-batch's in turn, as MicroBatch describes them.
  double score(const Batch& batch, const Tensor& logits = {});

 private:
  std::vector<MicroBatch> upload(const Batch& batch, const MicroBatch& common);
  PassSums download_sums();

  EngineOptions options_;
  ModelContext context_;
  Communicator& pipeline_;
  Model model_;
  ChunkStore store_;
  Schedule schedule_;
  Buffer staged_ids_;  ///< On the host: a row of tokens, then one of labels, for each micro-batch.
  Buffer ids_;
  Buffer staged_sums_;
  Buffer loss_sum_;
};

}  // namespace weft
