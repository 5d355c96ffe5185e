#pragma once

#include <functional>
#include <string>

#include "data/options.h"

namespace weft {

struct PrepareOptions {
  bool train = true;  ///< `weft eval` needs only data.valid.
  /// Receives a line for the log before each file, or group of files, is tokenised.
  std::function<void(const std::string&)> log = [](const std::string&) {};
  /// Polled on the caller's thread after each half megabyte of text. If it returns true,
  /// prepare_data throws ExitCode::stopped_early, and leaves only complete cache files.
  std::function<bool()> should_stop;
};

/// Tokenises the text sources that options.cache_folder does not hold yet, and checks all sources.
/// One rank calls it before any opens a TrainingStream or ValidationSet. If it refuses, it removes
/// the files and folders that it made.
void prepare_data(const DataOptions& options, const PrepareOptions& how = {});

}  // namespace weft
