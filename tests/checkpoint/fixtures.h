// Test tensors with known values, and helpers that shard them across ranks.
#pragma once

#include <deque>
#include <filesystem>
#include <optional>
#include <random>

#include "checkpoint/folders.h"
#include "checkpoint/resume.h"
#include "checkpoint/writer.h"
#include "parallel/world.h"
#include "tests/support/catch.h"
#include "tests/support/temporary_folder.h"

namespace weft::testing {

World& world();
Device& device();

/// Runs `work` on rank 0, between barriers.
void on_first_rank(const std::function<void()>& work);

/// Returns a value that is exact in fp32, and differs for elements less than a million apart.
float known_value(const NamedTensor& tensor, int64_t row, int64_t col, int64_t step);

/// This rank's boxes, filled with known values. Every other one is strided.
class Shares {
 public:
  /// Cuts each tensor into rectangles at random, and gives them to the first `owners` ranks.
  Shares(const std::vector<NamedTensor>& tensors, int64_t step, unsigned seed, int owners);
  Shares() = default;

  void add(const NamedTensor& tensor, const Box& box, int64_t step);
  void overwrite();

  std::vector<Segment> segments;

 private:
  void deal(const NamedTensor& tensor, const Box& box, int cuts, int64_t step, int owners);

  std::mt19937 random_;
  std::deque<Buffer> buffers_;
};

std::vector<NamedTensor> small_tensors();
CheckpointState state_at(int64_t step);
/// Counts the values of `source` that differ from known_value().
int64_t wrong_values(TensorSource& source, int64_t step);

/// A locked run folder that all ranks see.
class TestRun {
 public:
  explicit TestRun(const std::string& name = "run");
  ~TestRun();

  /// Saves small_tensors() and waits for it.
  void save(int64_t step, bool keep_for_good = false);
  std::shared_ptr<Checkpoint> resume();
  std::filesystem::path folder(int64_t step) const { return checkpoint_folder(dir, step); }
  /// Returns the sorted names of everything in checkpoints/.
  std::vector<std::string> entries() const;

  std::filesystem::path dir;
  std::optional<RunLock> lock;
  CheckpointOptions options{.shard_bytes = 16384};
  std::vector<std::string> warnings;

 private:
  std::optional<TemporaryFolder> temporary_;
};

std::string bytes_in(const std::filesystem::path& file);
void flip_byte(const std::filesystem::path& file, int64_t offset);

}  // namespace weft::testing
