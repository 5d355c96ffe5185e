#pragma once

#include <chrono>
#include <filesystem>
#include <memory>

namespace weft {

class World;

/// An exclusive lock on a run folder, so that one job at a time writes there. The lock of a killed
/// job expires.
class RunLock {
 public:
  /// Collective. Creates the folder if need be, and refuses if another job holds it for longer
  /// than `patience`.
  RunLock(World& world, std::filesystem::path run_dir,
          std::chrono::milliseconds patience = std::chrono::seconds(5));
  RunLock(const RunLock&) = delete;
  RunLock& operator=(const RunLock&) = delete;
  ~RunLock();

  const std::filesystem::path& run_dir() const { return run_dir_; }

  /// Fails on rank 0 if another job has taken over, as it may where flock does not reach across
  /// nodes and this job was suspended.
  void confirm() const;

 private:
  class Holder;
  std::filesystem::path run_dir_;
  std::unique_ptr<Holder> holder_;  ///< Only rank 0 has one.
};

}  // namespace weft
