#include "hub/weight_files.h"

#include <algorithm>
#include <cctype>
#include <optional>
#include <tuple>

#include "io/file.h"

namespace weft::hub {
namespace {

std::string stem_of(WeightFormat format) {
  return format == WeightFormat::torch ? "pytorch_model" : "model";
}

std::string extension_of(WeightFormat format) {
  return format == WeightFormat::torch ? ".bin" : ".safetensors";
}

std::string dotted(const std::string& variant) { return variant.empty() ? "" : "." + variant; }

std::optional<std::string> between(const std::string& name, const std::string& prefix,
                                   const std::string& suffix) {
  const size_t outside = prefix.size() + suffix.size();
  if (name.size() < outside || !name.starts_with(prefix) || !name.ends_with(suffix)) {
    return std::nullopt;
  }
  return name.substr(prefix.size(), name.size() - outside);
}

constexpr std::string_view shard_pattern = "-00000-of-00000";

bool ends_as_shard(std::string text) {
  std::ranges::replace_if(
      text, [](char letter) { return letter >= '0' && letter <= '9'; }, '0');
  return text.ends_with(shard_pattern);
}

std::optional<WeightFile> recognise(const std::string& name, WeightFormat format) {
  const std::string stem = stem_of(format);
  const std::string extension = extension_of(format);
  FileRole role = FileRole::index;
  std::optional<std::string> middle = between(name, stem + extension + ".index", ".json");
  if (!middle) {
    middle = between(name, stem, extension);
    if (!middle) return std::nullopt;
    role = ends_as_shard(*middle) ? FileRole::shard : FileRole::single;
    if (role == FileRole::shard) middle->resize(middle->size() - shard_pattern.size());
  }
  const std::string variant = middle->empty() ? "" : middle->substr(1);
  if (*middle != dotted(variant)) return std::nullopt;
  return WeightFile{.format = format, .role = role, .variant = variant, .name = name};
}

}  // namespace

std::string single_file_name(WeightFormat format, const std::string& variant) {
  return stem_of(format) + dotted(variant) + extension_of(format);
}

std::string index_file_name(WeightFormat format, const std::string& variant) {
  return stem_of(format) + extension_of(format) + ".index" + dotted(variant) + ".json";
}

std::string shard_file_name(WeightFormat format, const std::string& variant, int64_t shard,
                            int64_t shards) {
  return fmt::format("{}{}-{:05}-of-{:05}{}", stem_of(format), dotted(variant), shard, shards,
                     extension_of(format));
}

bool is_variant_name(const std::string& variant) {
  constexpr size_t longest = 100;
  const auto plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.';
  };
  return variant.size() <= longest && std::ranges::all_of(variant, plain) &&
         !ends_as_shard(variant);
}

std::optional<std::string> adapter_file_in(const std::filesystem::path& folder) {
  for (const char* name : {peft_config_name, peft_safetensors_name, peft_torch_name}) {
    if (name_is_taken(folder / name)) return name;
  }
  return std::nullopt;
}

std::vector<WeightFile> list_weight_files(const std::filesystem::path& folder) {
  std::vector<WeightFile> files;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    for (const WeightFormat format : {WeightFormat::safetensors, WeightFormat::torch}) {
      if (auto file = recognise(entry.path().filename(), format)) files.push_back(*file);
    }
  }
  if (error) refuse("cannot list {}: {}.", folder.string(), error.message());
  std::ranges::sort(files, {}, [](auto& one) { return std::tie(one.format, one.role, one.name); });
  return files;
}

}  // namespace weft::hub
