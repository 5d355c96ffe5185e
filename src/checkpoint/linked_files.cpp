#include "checkpoint/linked_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/damaged.h"
#include "checkpoint/folders.h"
#include "hub/weight_formats.h"
#include "io/hash.h"
#include "kernels/convert.h"

namespace weft::checkpoint {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LinkedFile, name, bytes, hashes)

bool is_frozen_file_name(const std::string& name) {
  return name.size() == frozen_file_name(0).size() && name.starts_with("frozen-") &&
         name.ends_with(".safetensors") && name.find('/') == std::string::npos;
}

bool is_linked_file_name(const std::string& name) {
  return is_frozen_file_name(name) || name == reference_scores_name;
}

LinkedFile describe_file(const std::filesystem::path& path) {
  const File file(path);
  LinkedFile described{.name = path.filename(), .bytes = file.size()};
  for (int64_t block = 0; block < count_hashed_blocks(file.size()); ++block) {
    described.hashes.push_back(hash_block(file, block));
  }
  return described;
}

std::string linked_files_text(const std::vector<LinkedFile>& files) {
  return nlohmann::json(files).dump();
}

std::vector<LinkedFile> parse_linked_files(const std::string& text) {
  const auto is_valid = [](const LinkedFile& file) {
    return is_linked_file_name(file.name) && file.bytes >= 0 &&
           std::ssize(file.hashes) == count_hashed_blocks(file.bytes);
  };
  try {
    auto files = nlohmann::json::parse(text).get<std::vector<LinkedFile>>();
    if (std::ranges::all_of(files, is_valid)) return files;
  } catch (const nlohmann::json::exception&) {  // It is reported below.
  }
  throw DamagedCheckpoint("the index's list of linked files is malformed");
}

std::vector<LinkedFile> linked_files_of(const CheckpointState& state) {
  const auto record = state.records.find(linked_files_key);
  return record == state.records.end() ? std::vector<LinkedFile>()
                                       : parse_linked_files(record->second);
}

void record_linked_files(const std::vector<LinkedFile>& files, CheckpointState& state) {
  state.records.erase(linked_files_key);
  state.required.erase(linked_files_key);
  if (files.empty()) return;
  state.records[linked_files_key] = linked_files_text(files);
  state.required[linked_files_key] = "frozen weights and reference scores in files of their own";
}

std::filesystem::path linked_files_folder(const std::filesystem::path& run_dir) {
  return checkpoint_folder(run_dir, 0).replace_filename(".linked");
}

void link_files(const std::vector<LinkedFile>& files, const std::filesystem::path& from,
                const std::filesystem::path& to) {
  namespace fs = std::filesystem;
  for (const LinkedFile& file : files) {
    std::error_code error;
    // A link to a symbolic link would break when that one's target is removed.
    const fs::path original = fs::canonical(from / file.name, error);
    if (error) throw FileError("find", from / file.name, error.value());
    fs::create_hard_link(original, to / file.name, error);
    if (error) fs::copy_file(original, to / file.name, error);
    if (error) throw FileError("write", to / file.name, error.value());
  }
}

LinkedFileReader::LinkedFileReader(File file, LinkedFile expected)
    : file_(std::move(file)), expected_(std::move(expected)), verified_(expected_.hashes.size()) {
  if (file_.size() == expected_.bytes) return;
  throw DamagedCheckpoint(fmt::format("{} has {} bytes and should have {}", file_.path().string(),
                                      file_.size(), expected_.bytes));
}

void LinkedFileReader::verify(int64_t block) {
  if (verified_.at(block)) return;
  const int64_t found = hash_block(file_, block);
  if (found != expected_.hashes[block]) {
    throw_mismatch(file_.path().string(), "", static_cast<uint32_t>(found));
  }
  verified_[block] = true;
}

void LinkedFileReader::verify_range(int64_t offset, int64_t bytes) {
  const int64_t end = count_hashed_blocks(std::min(offset + bytes, expected_.bytes));
  for (int64_t block = count_hashed_blocks(offset + 1) - 1; block < end; ++block) verify(block);
}

void LinkedFileReader::read(int64_t offset, void* out, int64_t bytes) {
  verify_range(offset, bytes);
  file_.read_at(offset, out, bytes);
}

std::vector<hub::StoredTensor> LinkedFileReader::list_tensors() {
  int64_t header_bytes = 0;
  read(0, &header_bytes, sizeof header_bytes);
  verify_range(sizeof header_bytes, std::clamp<int64_t>(header_bytes, 0, expected_.bytes));
  return hub::list_safetensors(file_);
}

void LinkedFileReader::read(const hub::StoredTensor& stored, const Box& box, const Tensor& out) {
  const int64_t cols = stored.tensor.cols();
  expect(box.row >= 0 && box.col >= 0 && box.row + box.rows <= stored.tensor.rows() &&
             box.col + box.cols <= cols,
         "a box inside its tensor");
  if (box.size() == 0) return;
  const int64_t rows_at_once = box.cols == cols ? box.rows : 1;
  std::vector<char> bytes(rows_at_once * box.cols * stored.type.bytes);
  for (int64_t row = 0; row < box.rows; row += rows_at_once) {
    read(stored.offset + ((box.row + row) * cols + box.col) * stored.type.bytes, bytes.data(),
         std::ssize(bytes));
    host::convert(Tensor::over(bytes.data(), stored.type.real.value(), rows_at_once, box.cols),
                  out.row_range(row, rows_at_once));
  }
}

}  // namespace weft::checkpoint
