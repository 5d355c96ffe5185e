#pragma once

#include <functional>
#include <string>

#include "data/options.h"

namespace weft {

struct PrepareOptions {
  bool train = true;  ///< `weft eval` needs only the validation sources.
  /// Receives a line for the log for each file, or group of files, that will be tokenised.
  std::function<void(const std::string&)> log = [](const std::string&) {};
  /// Polled on the caller's thread after each half megabyte of text. If it returns true,
  /// prepare_data throws ExitCode::stopped_early, and keeps the pieces that are finished.
  std::function<bool()> should_stop;
  int threads = 0;                         ///< With 0, it takes every available core.
  int64_t piece_bytes = int64_t{8} << 20;  ///< The stored bytes that a rank takes at a time.

  /// The ranks that share the work, and their collectives as World has them.
  int rank = 0;
  int ranks = 1;
  std::function<void(const std::function<void()>&)> agree = [](const auto& work) { work(); };
  std::function<std::string(std::string)> broadcast = std::identity();
};

/// Collective. Tokenises the text sources that options.cache_folder does not hold yet, and checks
/// all sources. Call it before opening a TrainingStream or ValidationSet. If it refuses, it removes
/// the files and folders that it made.
void prepare_data(const DataOptions& options, const PrepareOptions& how = {});

/// Whether the batches of training, and those of validation, have rows to pack.
struct Packing {
  bool training = false;
  bool validation = false;
};

/// Tells from each source's first row, without tokenising. Data that is missing or faulty counts
/// as streams, since a plan must work without it and prepare_data() will refuse it.
Packing foresee_packing(const DataOptions& options, bool for_training);

}  // namespace weft
