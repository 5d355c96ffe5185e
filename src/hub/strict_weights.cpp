#include "hub/strict_weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "hub/fused_experts.h"
#include "model/inventory.h"

namespace weft {
namespace {

using Stored = std::map<std::string, NamedTensor>;

std::optional<NamedTensor> take(Stored& stored, const std::string& name) {
  auto node = stored.extract(name);
  if (node.empty()) return std::nullopt;
  return std::move(node.mapped());
}

bool same_values(TensorSource& files, const NamedTensor& a, const NamedTensor& b) {
  constexpr int64_t band_elements = int64_t{1} << 18;
  if (a.shape != b.shape) return false;
  const int64_t band = divide_up(band_elements, a.cols());
  std::vector<float> first(band * a.cols());
  std::vector<float> second(first.size());
  for (int64_t row = 0; row < a.rows(); row += band) {
    const Box box{.row = row, .rows = std::min(band, a.rows() - row), .cols = a.cols()};
    files.read(a.name, box, Tensor::over(first.data(), DType::fp32, box.rows, box.cols));
    files.read(b.name, box, Tensor::over(second.data(), DType::fp32, box.rows, box.cols));
    if (std::memcmp(first.data(), second.data(), box.size() * sizeof(float)) != 0) return false;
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
  for (const auto& [name, tensor] : left_over) extra.push_back(name);
  refuse("the weights of {} do not fit the config.{}{}", origin,
         missing.empty() ? "" : " Missing: " + first_few(missing) + ".",
         extra.empty() ? "" : " Unexpected: " + first_few(extra) + ".");
}

}  // namespace

StrictWeights::StrictWeights(TensorSource& files, const ModelConfig& config,
                             const std::string& origin)
    : files_(hub::with_unfused_experts(files, config, origin)) {
  const std::string prefix = top_prefix(config);
  const std::string embedding = config.names.token_embedding + ".weight";
  const std::string head = config.names.head + ".weight";
  Stored stored;
  bool prefixed = false;
  for (const NamedTensor& tensor : files_->tensors()) {
    if (!is_derived_buffer(tensor.name)) stored[tensor.name] = tensor;
    prefixed = prefixed || tensor.name.starts_with(prefix);
  }
  headless_ = !prefixed && !stored.contains(head);
  const auto tied_head = config.tied_embeddings ? take(stored, head) : std::nullopt;

  std::vector<std::string> missing;
  for (const NamedTensor& wanted : named_tensors(config)) {
    const bool in_head = !wanted.name.starts_with(prefix);
    auto found = take(stored, wanted.name.substr(prefixed || in_head ? 0 : prefix.size()));
    if (!found && wanted.name == embedding) found = tied_head;
    if (found) {
      match(wanted, *found, origin);
    } else {
      (in_head ? absent_ : missing).push_back(wanted.name);
    }
  }
  refuse_differences(missing, stored, origin);

  if (tied_head && stored_names_.at(embedding) != head &&
      !same_values(files, {stored_names_.at(embedding), {config.vocabulary, config.hidden}},
                   *tied_head)) {
    refuse(
        "{} holds a {} that differs from {}, though the config ties them. Set "
        "tie_word_embeddings to false, in config.json or with model.set.",
        origin, head, embedding);
  }
}

void StrictWeights::match(const NamedTensor& wanted, const NamedTensor& stored,
                          const std::string& origin) {
  if (stored.shape != wanted.shape) {
    refuse("the weights of {} do not fit the config: {} is [{}], and should be [{}].", origin,
           stored.name, fmt::join(stored.shape, ", "), fmt::join(wanted.shape, ", "));
  }
  present_.push_back(wanted);
  stored_names_[wanted.name] = stored.name;
}

void StrictWeights::read(const std::string& name, const Box& box, const Tensor& out) {
  expect(has(name), "a tensor that is not absent");
  files_->read(stored_names_.at(name), box, out);
}

std::string top_prefix(const ModelConfig& config) {
  const std::string& name = config.names.token_embedding;
  return name.substr(0, name.find('.') + 1);
}

bool is_derived_buffer(const std::string& name) {
  const auto endings = {"rotary_emb.inv_freq", "position_ids", ".attn.bias", ".attn.masked_bias"};
  return std::any_of(endings.begin(), endings.end(),
                     [&](const char* ending) { return name.ends_with(ending); });
}

}  // namespace weft
