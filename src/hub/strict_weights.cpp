#include "hub/strict_weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <optional>

#include "architecture/inventory.h"
#include "architecture/tuning.h"
#include "base/units.h"
#include "hub/band_reader.h"
#include "hub/other_parts.h"
#include "hub/stacked_experts.h"

namespace weft {
namespace {

std::optional<StoredPart> take(StoredParts& stored, const std::string& name) {
  auto node = stored.extract(name);
  if (node.empty()) return std::nullopt;
  return std::move(node.mapped());
}

std::string first_few(std::vector<std::string> names, size_t most = 4) {
  if (names.size() <= most) return fmt::format("{}", fmt::join(names, ", "));
  const size_t others = names.size() - most;
  names.resize(most);
  return fmt::format("{} and {} more", fmt::join(names, ", "), others);
}

void refuse_differences(const std::vector<std::string>& missing, const StoredParts& left_over,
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
  const std::string module = parent_of(name);
  if (name.ends_with("LayerNorm.gamma")) return module + ".weight";
  return name.ends_with("LayerNorm.beta") ? module + ".bias" : name;
}

/// Returns the first component of a tensor's name, including its dot.
std::string top_module(const std::string& name) { return name.substr(0, name.find('.') + 1); }

StoredParts list_stored(const std::vector<NamedTensor>& tensors, const ModelConfig& config,
                        bool prefixed) {
  const TensorNames& names = config.names;
  const std::string prefix = top_prefix(config);
  const auto trunk = {names.token_embedding, names.position_embedding, names.block,
                      names.final_norm, names.pooler};
  StoredParts stored;
  for (const NamedTensor& tensor : tensors) {
    if (is_derived_buffer(tensor.name) || is_of_other_modality(tensor.name, config) ||
        !prediction_layer_of(tensor.name, config).empty()) {
      continue;
    }
    const auto holds_it = [&](const std::string& module) {
      return (module + ".").starts_with(prefix + top_module(tensor.name));
    };
    const bool lacks_prefix = !prefixed && std::ranges::any_of(trunk, holds_it);
    const std::string name =
        (lacks_prefix ? prefix : "") + modern_name(text_model_name(tensor.name, config));
    // A tensor that is stored under two spellings leaves one unmatched, and so is refused.
    stored.emplace(stored.contains(name) ? name + " again" : name, StoredPart{tensor});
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

/// Takes out the tensors of the heads that the task does not use. A stray tensor in the trunk or in
/// the task's own head stays, since the model may compute something else with it.
StoredParts take_unused_heads(StoredParts& stored, const ModelConfig& config, bool has_new_head) {
  const TensorNames& names = config.names;
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const NamedTensor& tensor : named_tensors(config)) shapes[tensor.name] = tensor.shape;
  const std::string own_head = config.task == ModelTask::classify ? names.classifier : names.head;
  const auto is_unused = [&](const std::string& name, const NamedTensor& tensor) {
    if (const auto wanted = shapes.find(name); wanted != shapes.end()) {
      return has_new_head && is_in_module(name, names.classifier) && wanted->second != tensor.shape;
    }
    if (is_from_pre_training(name, tensor, config)) return true;
    return top_module(name) != top_prefix(config) &&
           (has_new_head || top_module(name) != top_module(own_head + "."));
  };
  StoredParts unused;
  for (const auto& [name, tensor] : stored) {
    if (is_unused(name, tensor)) unused[name] = tensor;
  }
  for (const auto& [name, tensor] : unused) stored.erase(name);
  return unused;
}

/// Whether the tensor belongs to a head that the files lack entirely. The pooler may not be absent
/// from a trained classifier.
bool may_be_absent(const std::string& name, const StoredParts& stored, const ModelConfig& config,
                   bool has_new_head) {
  const std::string prefix = top_prefix(config);
  const bool in_pooler = is_in_module(name, config.names.pooler);
  if (name.starts_with(prefix) && !in_pooler) return false;
  return std::none_of(stored.begin(), stored.end(), [&](const auto& entry) {
    if (in_pooler && is_in_module(entry.first, config.names.pooler)) return true;
    return !entry.first.starts_with(prefix) && (!in_pooler || !has_new_head);
  });
}

/// Returns the tensors of `unused` that belong to no head that the family knows. They may be the
/// task's own head under a wrong name.
StoredParts unknown_heads(StoredParts unused, const TensorNames& names) {
  for (const std::string& module : {names.token_embedding, names.head, names.classifier}) {
    std::erase_if(unused, [&](const auto& entry) {
      return top_module(entry.first) == top_module(module + ".");
    });
  }
  return unused;
}

/// Returns the vocabulary size of the files. It may be below the config's only if `may_grow`.
int64_t stored_vocabulary(const StoredParts& stored, const ModelConfig& config, bool may_grow,
                          const std::string& origin) {
  const auto embedding = stored.find(config.names.token_embedding + ".weight");
  if (embedding == stored.end() || embedding->second.cols() != config.hidden)
    return config.vocabulary;
  const int64_t rows = embedding->second.rows();
  if (rows == 0 || rows >= config.vocabulary) return config.vocabulary;
  if (may_grow) return rows;
  refuse(
      "the weights of {0} do not fit the config: {1} has {2} rows, and vocab_size is {3}. Correct "
      "config.json, or add rows for the new tokens by training with model.set=vocab_size={3}.",
      origin, embedding->second.name, rows, config.vocabulary);
}

}  // namespace

StrictWeights::StrictWeights(TensorSource& files, const ModelConfig& config,
                             const std::string& origin, const ConfigEdits& edits)
    : files_(&files) {
  const bool prefixed = has_top_prefix(files, config);
  StoredParts non_weights = list_stored(files.non_weights(), config, prefixed);
  StoredParts unused = take_unused_heads(non_weights, config, edits.head);
  if (!non_weights.empty()) {
    refuse(
        "{}: {} is not F32, BF16, F16 or F64, as weights must be. Use a model that is not "
        "quantised.",
        origin, non_weights.begin()->second.name);
  }
  for (const NamedTensor& tensor : files.tensors()) {
    if (is_of_other_modality(tensor.name, config)) other_modalities_.push_back(tensor);
    prediction_layers_.insert(prediction_layer_of(tensor.name, config));
  }
  prediction_layers_.erase("");
  StoredParts stored = list_stored(files.tensors(), config, prefixed);
  unstack_experts(stored, config, origin);
  unfuse_experts(stored, config, origin);
  const std::string& head = config.names.head;
  headless_ = !prefixed && !stored.contains(head + ".weight");

  // A tied tensor may be stored under its second name as well, or only under that.
  const auto tie = [&](const std::string& name, const std::string& second_name, const char* cure) {
    if (config.task == ModelTask::classify && stored.contains(name)) return;
    const std::optional<StoredPart> second = take(stored, second_name);
    if (!second) return;
    const auto [first, is_only_copy] = stored.emplace(name, *second);
    if (is_only_copy || hub::same_values(files, first->second, *second)) return;
    refuse("{} holds a {} that differs from {}, though the config ties them. {}.", origin,
           second_name, name, cure);
  };
  if (config.tied_embeddings) {
    tie(config.names.token_embedding + ".weight", head + ".weight",
        "Set tie_word_embeddings to false, in config.json or with model.set");
  }
  if (config.task == ModelTask::masked) {
    tie(config.names.head_bias + ".bias", head + ".bias", "Remove the one that was not trained");
  }
  unused.merge(take_unused_heads(stored, config, edits.head));
  for (const auto& [name, tensor] : unused) unused_.push_back(tensor.name);
  StoredParts unknown = edits.head ? StoredParts() : unknown_heads(unused, config.names);

  ModelConfig as_saved = config;
  as_saved.vocabulary = stored_vocabulary(stored, config, edits.vocabulary, origin);
  new_tokens_ = config.vocabulary - as_saved.vocabulary;
  const std::vector<NamedTensor> wanted = named_tensors(config);
  const std::vector<NamedTensor> saved = new_tokens_ > 0 ? named_tensors(as_saved) : wanted;
  std::vector<std::string> missing;
  StoredParts left_over = stored;
  for (size_t index = 0; index < wanted.size(); ++index) {
    const std::string& name = wanted[index].name;
    const std::optional<StoredPart> found = take(left_over, name);
    if (!found) {
      const bool is_new = unknown.empty() && may_be_absent(name, stored, config, edits.head);
      (is_new ? absent_ : missing).push_back(name);
      continue;
    }
    require_shape(*found, saved[index].shape, origin);
    present_.push_back(wanted[index]);
    parts_[name] = *found;
    if (saved[index] != wanted[index]) grown_.try_emplace(name, files, *found);
  }
  if (!missing.empty()) left_over.merge(unknown);
  refuse_differences(missing, left_over, origin);
  if (has(config.names.classifier + ".weight")) match_classes(config, edits.stored_classes);
}

/// The same names in another order still mean the classes that were trained. Other names rename
/// the rows in place.
void StrictWeights::match_classes(const ModelConfig& config,
                                  const std::vector<std::string>& stored) {
  if (stored.size() != config.classes.size() || stored == config.classes) return;
  for (const std::string& name : config.classes) {
    class_rows_.push_back(std::ranges::find(stored, name) - stored.begin());
  }
  const bool reordered = std::ranges::count(class_rows_, std::ssize(stored)) == 0;
  if (reordered) reordered_module_ = config.names.classifier;
  classes_note_ =
      fmt::format("the trained head's classes {} are {} {}", first_few(stored, 12),
                  reordered ? "reordered as" : "renamed", first_few(config.classes, 12));
}

void StrictWeights::read(const std::string& name, const Box& box, const Tensor& out) {
  expect(has(name), "a tensor that is not absent");
  if (const auto grown = grown_.find(name); grown != grown_.end())
    return grown->second.read(box, out);
  const StoredPart& part = parts_.at(name);
  if (!is_in_module(name, reordered_module_)) return read_part(*files_, part, box, out);
  const bool is_bias = part.shape.size() == 1;
  for (int64_t i = 0; i < (is_bias ? box.cols : box.rows); ++i) {
    is_bias ? files_->read(part.name, {0, class_rows_[box.col + i], 1, 1}, out.col_range(i, 1))
            : files_->read(part.name, {class_rows_[box.row + i], box.col, 1, box.cols},
                           out.row_range(i, 1));
  }
}

std::vector<std::string> StrictWeights::notes() const {
  std::vector<std::string> notes;
  if (!absent_.empty()) {
    notes.push_back(fmt::format("the files lack {}, which start{} at random",
                                fmt::join(absent_, ", "), absent_.size() == 1 ? "s" : ""));
  }
  if (!unused_.empty()) {
    notes.push_back("this task leaves out the files' " + first_few(unused_, 12));
  }
  if (!prediction_layers_.empty()) {
    notes.push_back(
        fmt::format("weft leaves out {}, which the files have for multi-token prediction",
                    fmt::join(prediction_layers_, ", ")));
  }
  if (!classes_note_.empty()) notes.push_back(classes_note_);
  if (new_tokens_ > 0) {
    notes.push_back(fmt::format("the vocabulary grows by {}, drawn about the mean of the old ones",
                                format_count(new_tokens_, "token")));
  }
  return notes;
}

}  // namespace weft
