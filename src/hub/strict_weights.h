// Weights checked against a config, under the names of architecture/inventory.h.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "hub/config_text.h"
#include "hub/grown_vocabulary.h"
#include "hub/tensor_matching.h"

namespace weft {

/// Files may lack the top prefix or the whole head, hold other heads and buffers such as
/// rotary_emb.inv_freq, and hold a tied matrix under either name or both. Experts may be fused, and
/// norms may have gamma and beta. Any other missing, extra or misshapen tensor is refused by name.
class StrictWeights final : public TensorSource {
 public:
  /// `files` must outlive this. `origin` names it in messages. To load only the first layers, pass
  /// the whole model's config and read what is needed.
  StrictWeights(TensorSource& files, const ModelConfig& config, const std::string& origin,
                const ConfigEdits& edits = {});

  /// The tensors of named_tensors() that the files have, in the same order.
  std::vector<NamedTensor> tensors() const override { return present_; }
  DType type_of(const std::string& name) const override {
    return grown_.contains(name) ? DType::fp32 : files_->type_of(parts_.at(name).name);
  }
  void read(const std::string& name, const Box& box, const Tensor& out) override;

  bool has(const std::string& name) const { return parts_.contains(name); }
  /// The tensors of a head that the files lack.
  const std::vector<std::string>& absent() const { return absent_; }
  /// The tensors of heads that the files have and the task does not use.
  const std::vector<std::string>& unused() const { return unused_; }
  /// The tensors of a multimodal model's other parts, under their names in the files.
  const std::vector<NamedTensor>& other_modalities() const { return other_modalities_; }
  /// The files' modules for multi-token prediction, which no task uses.
  const std::set<std::string>& prediction_layers() const { return prediction_layers_; }
  /// How many tokens the config has beyond those of the files.
  int64_t new_tokens() const { return new_tokens_; }
  /// One line for each way in which the model differs from its files.
  std::vector<std::string> notes() const;
  /// Whether the files are those of a bare LlamaModel or the like, with no head and no top prefix.
  bool headless() const { return headless_; }

 private:
  void match_classes(const ModelConfig& config, const std::vector<std::string>& stored);

  TensorSource* files_;
  std::vector<NamedTensor> present_;
  StoredParts parts_;
  std::map<std::string, hub::GrownTensor> grown_;
  std::vector<std::string> absent_;
  std::vector<std::string> unused_;
  std::vector<NamedTensor> other_modalities_;
  std::set<std::string> prediction_layers_;
  std::string reordered_module_;
  std::vector<int64_t> class_rows_;  ///< Each class's row in the files' `reordered_module_`.
  std::string classes_note_;
  int64_t new_tokens_ = 0;
  bool headless_ = false;
};

}  // namespace weft
