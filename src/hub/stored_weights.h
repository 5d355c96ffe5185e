#pragma once

#include <map>
#include <set>
#include <span>

#include "hub/stored_tensor.h"
#include "hub/weight_files.h"
#include "hub/zip_reader.h"

namespace weft::hub {

/// The floating-point tensors of one or more weight files. Reads go through a small buffer, and
/// only one file is open at a time. A zip checksum covers a whole tensor, so only the rank that
/// reads the first element verifies it. A sharded tensor is thus read once more in all, not once
/// per rank.
class StoredWeights final : public TensorSource {
 public:
  /// Returns the names of all tensors in the file, including derived buffers.
  std::vector<std::string> add_file(const std::filesystem::path& file, WeightFormat format);

  /// The common type of all the weights.
  std::optional<DType> dtype() const { return dtype_; }
  const std::vector<std::filesystem::path>& files() const { return files_; }

  std::vector<NamedTensor> tensors() const override;
  std::vector<NamedTensor> non_weights() const override { return non_weights_; }
  DType type_of(const std::string& name) const override {
    return common_type(std::nullopt, *entries_.at(name).stored.type.real);
  }
  void read(const std::string& name, const Box& box, const Tensor& out) override;

  /// These two are for the `non_weights` of safetensors files, such as quantised weights.
  bool has_bytes(const std::string& name, std::string_view type) const;
  void read_bytes(const std::string& name, int64_t first, std::span<uint8_t> out);

 private:
  struct Entry {
    StoredTensor stored;
    size_t file = 0;
  };
  /// A strided range of elements in a file, and their strided destination.
  struct Run {
    int64_t first = 0;
    int64_t count = 0;
    int64_t stride = 1;
    float* out = nullptr;
    int64_t out_stride = 1;
  };

  void open(const Entry& entry);
  void read_run(const StoredTensor& stored, Run run);

  std::vector<std::filesystem::path> files_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, Entry> byte_entries_;
  std::vector<NamedTensor> non_weights_;
  std::set<std::pair<size_t, int64_t>> verified_;  ///< Pairs of a file and a zip entry.
  std::optional<DType> dtype_;
  std::optional<File> plain_;
  std::optional<ZipReader> zip_;  ///< The same file, if it is a zip archive.
  std::vector<char> buffer_;
};

}  // namespace weft::hub
