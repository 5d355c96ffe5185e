// Weights checked against a config, under the names of model/inventory.h.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "architecture/config.h"
#include "memory/named_tensor.h"

namespace weft {

/// Whether the files were saved for the config's task and classes.
enum class StoredHead { same, other };

/// Files may lack the top prefix or the whole head, hold buffers such as rotary_emb.inv_freq, and
/// hold a tied matrix under either name or both. Experts may be fused, and norms may have gamma and
/// beta. Any other missing, extra or misshapen tensor is refused by name.
class StrictWeights final : public TensorSource {
 public:
  /// `files` must outlive this. `origin` names it in messages. To load only the first layers, pass
  /// the whole model's config and read what is needed.
  StrictWeights(TensorSource& files, const ModelConfig& config, const std::string& origin,
                StoredHead stored_head = StoredHead::same);

  /// Those of named_tensors() that are not absent, in the same order.
  std::vector<NamedTensor> tensors() const override { return present_; }
  void read(const std::string& name, const Box& box, const Tensor& out) override;

  bool has(const std::string& name) const { return stored_names_.contains(name); }
  /// The tensors of a head that the files lack.
  const std::vector<std::string>& absent() const { return absent_; }
  /// The tensors of heads that the files have and the model does not.
  const std::vector<std::string>& unused() const { return unused_; }
  /// The files are those of a bare LlamaModel or the like: no head and no top prefix.
  bool headless() const { return headless_; }

 private:
  void match(const NamedTensor& wanted, const NamedTensor& stored, const std::string& origin);

  std::unique_ptr<TensorSource> files_;
  std::vector<NamedTensor> present_;
  std::map<std::string, std::string> stored_names_;
  std::vector<std::string> absent_;
  std::vector<std::string> unused_;
  bool headless_ = false;
};

}  // namespace weft
