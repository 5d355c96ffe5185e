#include "hub/strict_weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>

#include "architecture/inventory.h"
#include "hub/band_reader.h"
#include "hub/fused_experts.h"
#include "hub/tensor_matching.h"

namespace weft {
namespace {

using Stored = std::map<std::string, NamedTensor>;

std::optional<NamedTensor> take(Stored& stored, const std::string& name) {
  auto node = stored.extract(name);
  if (node.empty()) return std::nullopt;
  return std::move(node.mapped());
}

bool same_values(TensorSource& files, const NamedTensor& a, const NamedTensor& b) {
  if (a.shape != b.shape) return false;
  hub::BandReader first(files, a);
  hub::BandReader second(files, b);
  while (first.next() && second.next()) {
    if (first.bytes() != second.bytes()) return false;
  }
  return true;
}

std::string first_few(std::vector<std::string> names) {
  constexpr size_t most = 4;
  if (names.size() <= most) return fmt::format("{}", fmt::join(names, ", "));
  const size_t others = names.size() - most;
  names.resize(most);
  return fmt::format("{} and {} more", fmt::join(names, ", "), others);
}

void refuse_differences(const std::vector<std::string>& missing, const Stored& left_over,
                        const std::string& origin) {
  if (missing.empty() && left_over.empty()) return;
  std::vector<std::string> extra;
  for (const auto& [name, tensor] : left_over) extra.push_back(tensor.name);
  refuse("the weights of {} do not fit the config.{}{}", origin,
         missing.empty() ? "" : " Missing: " + first_few(missing) + ".",
         extra.empty() ? "" : " Unexpected: " + first_few(extra) + ".");
}

/// The first BERT files have TensorFlow's names for a norm's tensors.
std::string modern_name(const std::string& name) {
  const std::string module = name.substr(0, name.rfind('.'));
  if (name.ends_with("LayerNorm.gamma")) return module + ".weight";
  return name.ends_with("LayerNorm.beta") ? module + ".bias" : name;
}

/// By the name that the inventory would give each.
Stored list_stored(const TensorSource& files, const ModelConfig& config, bool prefixed) {
  Stored stored;
  for (const NamedTensor& tensor : files.tensors()) {
    if (is_derived_buffer(tensor.name)) continue;
    const bool in_head = is_in_module(tensor.name, config.names.head) ||
                         is_in_module(tensor.name, config.names.classifier) ||
                         is_in_module(tensor.name, config.names.head_bias) ||
                         is_in_module(tensor.name, config.names.next_sentence);
    const std::string name =
        (prefixed || in_head ? "" : top_prefix(config)) + modern_name(tensor.name);
    // A second spelling of one tensor is then left over, and so refused.
    stored.emplace(stored.contains(name) ? name + " again" : name, tensor);
  }
  return stored;
}

/// Whether it is a tensor of BERT's pooler or next-sentence head, which pre-training leaves behind.
bool is_from_pre_training(const std::string& name, const NamedTensor& tensor,
                          const ModelConfig& config) {
  const auto is_of_linear = [&](const std::string& module, int64_t outputs) {
    if (module.empty()) return false;
    return (name == module + ".weight" && tensor.shape == std::vector{outputs, config.hidden}) ||
           (name == module + ".bias" && tensor.shape == std::vector{outputs});
  };
  return is_of_linear(config.names.pooler, config.hidden) ||
         is_of_linear(config.names.next_sentence, 2);
}

/// Takes out the tensors of heads that the config does not use, and returns their names.
std::vector<std::string> take_other_heads(Stored& stored, const ModelConfig& config,
                                          StoredHead stored_head) {
  Stored wanted;
  for (const NamedTensor& tensor : named_tensors(config)) wanted[tensor.name] = tensor;
  const TensorNames& names = config.names;
  const auto is_unused = [&](const std::string& name, const NamedTensor& tensor) {
    if (const auto entry = wanted.find(name); entry != wanted.end()) {
      return stored_head == StoredHead::other && is_in_module(name, names.classifier) &&
             entry->second.shape != tensor.shape;
    }
    return is_from_pre_training(name, tensor, config) ||
           (stored_head == StoredHead::other && !name.starts_with(top_prefix(config)));
  };
  std::vector<std::string> unused;
  std::erase_if(stored, [&](const auto& entry) {
    if (!is_unused(entry.first, entry.second)) return false;
    unused.push_back(entry.second.name);
    return true;
  });
  return unused;
}

/// Whether the tensor belongs to a head of which the files have nothing. A classifier that was
/// trained cannot do without its pooler.
bool may_be_absent(const std::string& name, const Stored& stored, const ModelConfig& config,
                   StoredHead stored_head) {
  const std::string prefix = top_prefix(config);
  const bool in_pooler = is_in_module(name, config.names.pooler);
  if (name.starts_with(prefix) && !in_pooler) return false;
  return std::none_of(stored.begin(), stored.end(), [&](const auto& entry) {
    if (in_pooler && is_in_module(entry.first, config.names.pooler)) return true;
    return !entry.first.starts_with(prefix) && (!in_pooler || stored_head == StoredHead::same);
  });
}

}  // namespace

StrictWeights::StrictWeights(TensorSource& files, const ModelConfig& config,
                             const std::string& origin, StoredHead stored_head)
    : files_(hub::with_unfused_experts(files, config, origin)) {
  const std::string embedding = config.names.token_embedding + ".weight";
  const std::string head = config.names.head + ".weight";
  const bool prefixed = has_top_prefix(*files_, config);
  Stored stored = list_stored(*files_, config, prefixed);
  headless_ = !prefixed && !stored.contains(head);

  const auto tied_head = config.tied_embeddings ? take(stored, head) : std::nullopt;
  if (tied_head) stored.emplace(embedding, *tied_head);
  const std::string bias = config.names.head_bias + ".bias";
  const auto tied_bias =
      config.task == ModelTask::masked ? take(stored, config.names.head + ".bias") : std::nullopt;
  if (tied_bias) stored.emplace(bias, *tied_bias);
  unused_ = take_other_heads(stored, config, stored_head);

  std::vector<std::string> missing;
  Stored left_over = stored;
  for (const NamedTensor& wanted : named_tensors(config)) {
    if (const auto found = take(left_over, wanted.name)) {
      match(wanted, *found, origin);
    } else {
      (may_be_absent(wanted.name, stored, config, stored_head) ? absent_ : missing)
          .push_back(wanted.name);
    }
  }
  refuse_differences(missing, left_over, origin);

  if (tied_head && stored_names_.at(embedding) != head &&
      !same_values(files, {stored_names_.at(embedding), {config.vocabulary, config.hidden}},
                   *tied_head)) {
    refuse(
        "{} holds a {} that differs from {}, though the config ties them. Set "
        "tie_word_embeddings to false, in config.json or with model.set.",
        origin, head, embedding);
  }
  if (tied_bias && stored_names_.at(bias) != tied_bias->name &&
      !same_values(files, {stored_names_.at(bias), {config.vocabulary}}, *tied_bias)) {
    refuse(
        "{} holds a {} that differs from {}, though the head has one bias. Remove the one that "
        "was not trained.",
        origin, tied_bias->name, bias);
  }
}

void StrictWeights::match(const NamedTensor& wanted, const NamedTensor& stored,
                          const std::string& origin) {
  require_shape(stored, wanted.shape, origin);
  present_.push_back(wanted);
  stored_names_[wanted.name] = stored.name;
}

void StrictWeights::read(const std::string& name, const Box& box, const Tensor& out) {
  expect(has(name), "a tensor that is not absent");
  files_->read(stored_names_.at(name), box, out);
}

}  // namespace weft
