#include "data/dataset_folder.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "base/units.h"
#include "base/words.h"
#include "data/source_paths.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

enum class NamedSplit { none, train, validation, test };

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

bool describes_dataset(const fs::path& file) {
  return is_among(folded(file.filename().string()),
                  {"readme.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"});
}

bool holds_no_data(const fs::path& file) {
  const fs::path name = folded(file.filename().string());
  // datasets keeps its state and the results of map() and shuffle() beside the data.
  const bool is_work =
      name == "state.json" || (name.extension() == ".arrow" && name.native().starts_with("cache-"));
  return describes_dataset(file) ||
         (is_work && path_exists(file.parent_path() / "dataset_info.json")) ||
         is_among(name.stem().native(), {"readme", "license", "licence", "notice", "citation"}) ||
         is_among(name.extension().native(), {".md", ".py", ".ipynb", ".yaml", ".yml", ".lock",
                                              ".pdf", ".png", ".jpg", ".jpeg", ".svg", ".gif"});
}

/// The last such word of the path counts, as in squad-train/validation-00000.parquet.
NamedSplit split_named_in(const fs::path& path) {
  NamedSplit split = NamedSplit::none;
  std::string word;
  for (const char letter : folded(path.string()) + '.') {
    if (letter >= 'a' && letter <= 'z') {
      word += letter;
      continue;
    }
    if (is_among(word, {"train", "training"})) split = NamedSplit::train;
    if (is_among(word, {"validation", "valid", "val", "dev"})) split = NamedSplit::validation;
    if (is_among(word, {"test", "testing", "eval", "evaluation"})) split = NamedSplit::test;
    word.clear();
  }
  return split;
}

/// Shards of one subset differ only in the numbers of their folders, and from the first number of
/// their names on.
std::string subset_of(const fs::path& path) {
  const auto is_digit = [](unsigned char letter) { return std::isdigit(letter) != 0; };
  std::string folder = path.parent_path();
  std::erase_if(folder, is_digit);
  const std::string name = path.stem();
  return fmt::format("{}/{}{}", folder,
                     std::string(name.begin(), std::ranges::find_if(name, is_digit)),
                     path.extension().string());
}

void refuse_several_subsets(const fs::path& folder, const std::vector<fs::path>& files) {
  const fs::path first = files[0].lexically_relative(folder);
  for (const fs::path& file : files) {
    const fs::path other = file.lexically_relative(folder);
    if (subset_of(other) == subset_of(first)) continue;
    refuse(
        "{} holds several subsets, such as {} and {}, which may repeat the same rows. Name those "
        "that you want with a subfolder or a glob.",
        folder.string(), first.string(), other.string());
  }
}

}  // namespace

std::string choose_split(const fs::path& folder, Split split, std::vector<fs::path>& files) {
  using enum NamedSplit;
  std::ranges::sort(files);
  const bool is_published = std::ranges::any_of(files, [](const fs::path& file) {
    return describes_dataset(file) || text_kind(file) == FileKind::table;
  });
  if (is_published) std::erase_if(files, holds_no_data);
  if (is_published && files.empty()) {
    refuse("{} has a dataset's description, but no data. Download that too.", folder.string());
  }
  std::map<NamedSplit, std::vector<fs::path>> splits;
  for (const fs::path& file : files) {
    splits[split_named_in(file.lexically_relative(folder))].push_back(file);
  }
  if (!is_published) {
    const bool mixes =
        splits.contains(train) && (splits.contains(validation) || splits.contains(test));
    return !mixes ? ""
                  : fmt::format("all files of {} are read, although their names say train and {}",
                                folder.string(), splits.contains(test) ? "test" : "validation");
  }
  for (const NamedSplit wanted :
       split == Split::train ? std::vector{train, none} : std::vector{validation, test, none}) {
    if (!splits.contains(wanted) || (wanted == none && splits.contains(train))) continue;
    const int64_t others = std::ssize(files) - std::ssize(splits[wanted]);
    files = std::move(splits[wanted]);
    if (wanted != none) refuse_several_subsets(folder, files);
    if (others == 0) return "";
    return fmt::format("reads {}{}, and not the {} of other splits",
                       files[0].lexically_relative(folder).string(),
                       files.size() == 1 ? "" : fmt::format(" and {} more", files.size() - 1),
                       format_count(others, "file"));
  }
  refuse("{} has no {} split. {}", folder.string(),
         split == Split::train ? "train" : "validation or test",
         split == Split::train ? "To train on another, name its files with a glob."
                               : "Hold some rows out with data.valid-fraction, or name files.");
}

}  // namespace weft
