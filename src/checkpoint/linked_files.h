// The files of a checkpoint that never change during a run: the frozen weights, and the reference
// scores of preference tuning. They are written once, and each checkpoint gets a hard link to them,
// or a copy where the file system has no links. So every checkpoint folder is complete in itself.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/state.h"
#include "hub/stored_tensor.h"

namespace weft::checkpoint {

/// The name of the index's record that lists the files, and of the feature that it requires.
inline constexpr const char* linked_files_key = "linked files";
inline constexpr const char* reference_scores_name = "reference-scores.bin";

inline std::string frozen_file_name(int64_t index) {
  return fmt::format("frozen-{:05}.safetensors", index + 1);
}
bool is_frozen_file_name(const std::string& name);
bool is_linked_file_name(const std::string& name);

struct LinkedFile {
  std::string name;
  int64_t bytes = 0;
  std::vector<int64_t> hashes;  ///< One for each block. See io/hash.h.
};

/// Reads the whole file.
LinkedFile describe_file(const std::filesystem::path& path);

std::string linked_files_text(const std::vector<LinkedFile>& files);
/// Throws DamagedCheckpoint.
std::vector<LinkedFile> parse_linked_files(const std::string& text);
std::vector<LinkedFile> linked_files_of(const CheckpointState& state);
void record_linked_files(const std::vector<LinkedFile>& files, CheckpointState& state);

/// The hidden folder from which a running job links the files into its checkpoints.
std::filesystem::path linked_files_folder(const std::filesystem::path& run_dir);
void link_files(const std::vector<LinkedFile>& files, const std::filesystem::path& from,
                const std::filesystem::path& to);

/// One linked file of an open checkpoint. No byte is returned before its hash has been verified.
class LinkedFileReader {
 public:
  /// Throws DamagedCheckpoint, as the other members do.
  LinkedFileReader(File file, LinkedFile expected);

  const File& file() const { return file_; }
  int64_t blocks() const { return std::ssize(verified_); }
  void verify(int64_t block);
  void trust() { verified_.assign(verified_.size(), true); }

  void read(int64_t offset, void* out, int64_t bytes);
  /// These two are for a file of frozen weights.
  std::vector<hub::StoredTensor> list_tensors();
  void read(const hub::StoredTensor& stored, const Box& box, const Tensor& out);

 private:
  void verify_range(int64_t offset, int64_t bytes);

  File file_;
  LinkedFile expected_;
  std::vector<bool> verified_;
};

}  // namespace weft::checkpoint
