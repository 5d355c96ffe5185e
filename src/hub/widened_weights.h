// Quantised weights as they are published, widened to fp32 as they are read.
#pragma once

#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "hub/stored_weights.h"

namespace weft::hub {

/// What a quantization_config says, if it names one of these two formats.
///
///   fp8    NAME.weight is E4M3, and NAME.weight_scale_inv has a factor for each block of it,
///          or one for all of it.
///   mxfp4  NAME_blocks is u8 [experts, out, in / 32, 16], with two E2M1 numbers in each byte, and
///          NAME_scales has a power of two for each 32. They stand for NAME, [experts, in, out].
struct Quantization {
  bool is_mxfp4 = false;
  int64_t block_rows = 128;
  int64_t block_cols = 128;
};

/// Removes a quantization_config of those formats from `config`, and leaves any other.
std::optional<Quantization> take_quantization(nlohmann::json& config);

class WidenedWeights final : public TensorSource {
 public:
  /// Refuses scales that do not fit their weights. `origin` names the files.
  WidenedWeights(std::unique_ptr<StoredWeights> files, const Quantization& format,
                 const std::string& origin);

  std::vector<NamedTensor> tensors() const override { return tensors_; }
  std::vector<NamedTensor> non_weights() const override { return non_weights_; }
  DType type_of(const std::string& name) const override {
    if (!quantized_.contains(name)) return files_->type_of(name);
    return format_.is_mxfp4 ? DType::bf16 : DType::fp32;
  }
  void read(const std::string& name, const Box& box, const Tensor& out) override;

 private:
  struct Quantized {
    NamedTensor codes;
    NamedTensor scales;
  };

  void read_fp8(const Quantized& tensor, const Box& box, const Tensor& out);
  void read_mxfp4(const Quantized& tensor, const Box& box, const Tensor& out);

  std::unique_ptr<StoredWeights> files_;
  Quantization format_;
  std::vector<NamedTensor> tensors_;
  std::vector<NamedTensor> non_weights_;
  std::map<std::string, Quantized> quantized_;
};

}  // namespace weft::hub
