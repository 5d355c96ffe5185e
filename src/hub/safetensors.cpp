#include <algorithm>
#include <nlohmann/json.hpp>

#include "hub/weight_formats.h"
#include "io/atomic_file.h"
#include "io/json_file.h"

namespace weft::hub {
namespace {

using nlohmann::json;

constexpr int64_t length_bytes = sizeof(int64_t);

int64_t data_bytes(const StoredTensor& stored) { return stored.tensor.size() * stored.type.bytes; }

std::vector<int64_t> counts_in(const File& file, const std::string& name, const json& entry,
                               const char* key) {
  const auto is_count = [](const json& item) {
    return item.is_number_integer() && item.get<int64_t>() >= 0;
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_count)) {
    refuse_broken(file.path(), fmt::format("{} lacks a list of counts as {}", shown(name), key));
  }
  return list->get<std::vector<int64_t>>();
}

StoredType type_in(const File& file, const std::string& name, const json& entry) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string())
    refuse_broken(file.path(), name + " has no dtype");
  const auto& text = dtype->get_ref<const std::string&>();
  for (const StoredType& type : stored_types) {
    if (type.safetensors_name == text) return type;
  }
  refuse("{}: {} has the type {}, but weights must be F32, BF16, F16 or F64.", file.path().string(),
         name, shown(text));
}

/// The result's offset still counts from the end of the header, not from the start of the file.
StoredTensor read_entry(const File& file, const std::string& name, const json& entry) {
  StoredTensor stored{.tensor = {name, counts_in(file, name, entry, "shape")}};
  check_limits(stored.tensor, file.path());
  stored.type = type_in(file, name, entry);
  stored.strides = dense_strides(stored.tensor.shape);
  const std::vector<int64_t> range = counts_in(file, name, entry, "data_offsets");
  if (range.size() != 2 || range[1] - range[0] != data_bytes(stored)) {
    refuse_broken(file.path(), "the data_offsets of " + name + " do not fit its shape");
  }
  stored.offset = range[0];
  return stored;
}

void place_after_header(const File& file, int64_t start, std::vector<StoredTensor>& tensors) {
  std::ranges::sort(tensors, {}, [](auto& one) { return std::pair(one.offset, data_bytes(one)); });
  int64_t end = start;
  for (StoredTensor& stored : tensors) {
    if (stored.offset != end - start) {
      refuse_broken(file.path(), stored.tensor.name + " overlaps another tensor or follows a gap");
    }
    stored.offset = end;
    end += data_bytes(stored);
    if (end > file.size()) refuse_broken(file.path(), "it is cut off in " + stored.tensor.name);
  }
  if (end != file.size()) refuse_broken(file.path(), "it goes on after its last tensor");
}

std::string header_of(const std::vector<NamedTensor>& tensors, DType of_file) {
  json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const NamedTensor& tensor : tensors) {
    const DType dtype = written_type(tensor, of_file);
    const int64_t end = offset + tensor.size() * size_of(dtype);
    header[tensor.name] = {{"dtype", stored_type(dtype).safetensors_name},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  const int64_t length = round_up(std::ssize(text), length_bytes);
  text.resize(length, ' ');
  return std::string(bytes_of(&length)) + text;
}

}  // namespace

std::vector<StoredTensor> list_safetensors(const File& file) {
  const int64_t length = read_int64(file, 0);
  if (length < 0 || length > file.size() - length_bytes) {
    refuse_broken(file.path(), "it is cut off in its header, or not a safetensors file");
  }
  check_header_size(length, "a header", file.path());
  const json header =
      parse_json(read_bytes(file, length_bytes, length), "the header of " + file.path().string());
  if (!header.is_object()) refuse_broken(file.path(), "its header is not a JSON object");

  std::vector<StoredTensor> tensors;
  for (const auto& item : header.items()) {
    if (item.key() != "__metadata__") tensors.push_back(read_entry(file, item.key(), item.value()));
  }
  place_after_header(file, length_bytes + length, tensors);
  return tensors;
}

void write_safetensors(const std::filesystem::path& path, const Shard& shard) {
  AtomicFile file(path);
  file.append(header_of(shard.tensors, shard.dtype));
  for (const NamedTensor& tensor : shard.tensors) {
    const DType dtype = written_type(tensor, shard.dtype);
    for (BandReader band(*shard.source, tensor); band.next();) file.append(band.bytes(dtype));
  }
  file.publish();
}

}  // namespace weft::hub
