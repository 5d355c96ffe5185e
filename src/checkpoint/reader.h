#pragma once

#include <filesystem>
#include <memory>
#include <set>

#include "checkpoint/damaged.h"
#include "checkpoint/state.h"
#include "memory/named_tensor.h"

namespace weft {

/// Reads a checkpoint folder. Tensor names include their prefixes. It needs no MPI and no
/// permission to write, and no job prunes the folder while this object exists. No value is returned
/// before its checksum has been verified. Only proven damage throws DamagedCheckpoint; a read that
/// keeps failing throws ExitCode::lost.
class Checkpoint : public TensorSource {
 public:
  /// Checks the index and each shard's size and header. Refuses a newer format.
  explicit Checkpoint(std::filesystem::path folder);
  ~Checkpoint() override;

  const std::filesystem::path& folder() const;
  const CheckpointState& state() const;
  int64_t shard_count() const;
  int64_t file_bytes() const;  ///< With the linked files, which other checkpoints may share.
  /// The tensors in linked files, without their prefix. See checkpoint/linked_files.h.
  std::set<std::string> frozen_names() const;
  /// Returns the bytes of a linked file, which are none if the checkpoint lacks it.
  std::string read_linked_file(const std::string& name);
  /// Returns a hash of the step and the checksums, which tells checkpoints apart without reading.
  std::string fingerprint() const;

  std::vector<NamedTensor> tensors() const override;
  DType type_of(const std::string& name) const override;
  void read(const std::string& name, const Box& box, const Tensor& out) override;

  /// Verifies the checksums of one of `parts` equal parts of the data.
  void verify(int part = 0, int parts = 1);
  /// Marks all data as verified. Call it once other ranks have verified the other parts.
  void trust();

 private:
  struct Contents;
  std::unique_ptr<Contents> contents_;
};

/// Opens the checkpoint that locate_checkpoint() finds, or returns null. If a running job prunes
/// that one first, it opens the one that has replaced it.
std::shared_ptr<Checkpoint> open_checkpoint(const std::filesystem::path& path);

/// Returns the tensors whose names start with `prefix`, with the prefix removed.
std::unique_ptr<TensorSource> tensors_under(std::shared_ptr<TensorSource> source,
                                            std::string prefix = weights_prefix);

}  // namespace weft
