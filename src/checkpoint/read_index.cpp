#include <algorithm>
#include <array>
#include <map>
#include <unordered_set>

#include "checkpoint/damaged.h"
#include "checkpoint/format_1_json.h"
#include "checkpoint/hdf5_handle.h"
#include "checkpoint/index.h"
#include "checkpoint/linked_files.h"
#include "checkpoint/seal.h"

namespace weft::checkpoint {
namespace {

using hdf5::check;
using hdf5::Handle;

constexpr int64_t most_values = int64_t{1} << 50;
constexpr int64_t most_block_values = int64_t{1} << 26;

/// The names under `required` that this weft implements.
constexpr std::array<std::string_view, 1> known_features{linked_files_key};

void require(bool condition, std::string_view what) {
  if (!condition) throw hdf5::LibraryError(fmt::format("{} is not valid", what));
}

template <class Value>
Value get_attribute(hid_t object, const std::string& name, hid_t type) {
  const Handle attribute(H5Aopen(object, name.c_str(), H5P_DEFAULT));
  require(H5Sget_simple_extent_npoints(Handle(H5Aget_space(attribute))) == 1, name);
  Value value{};
  check(H5Aread(attribute, type, &value));
  return value;
}

int64_t get_count(hid_t object, const std::string& name) {
  const auto count = get_attribute<int64_t>(object, name, H5T_STD_I64LE);
  require(count >= 0, name);
  return count;
}

template <class Array>
Array get_array(hid_t file, const std::string& name, hid_t type, int64_t most_elements) {
  const Handle dataset(H5Dopen2(file, name.c_str(), H5P_DEFAULT));
  const int64_t count = check(H5Sget_simple_extent_npoints(Handle(H5Dget_space(dataset))));
  if (count == 0) return {};
  // Only a contiguous dataset has an offset. A virtual or external one could read any other file.
  require(count <= most_elements && H5Dget_offset(dataset) != HADDR_UNDEF, name);
  Array values(count, 0);
  check(H5Dread(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()));
  return values;
}

herr_t collect_hard_link(hid_t, const char* name, const H5L_info_t* link, void* names) {
  static_cast<std::vector<std::string>*>(names)->emplace_back(name);
  return link->type == H5L_TYPE_HARD ? 0 : 1;
}

/// Refuses soft and external links among the group's direct members.
void check_links(hid_t group) {
  std::vector<std::string> names;
  require(check(H5Literate(group, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, collect_hard_link,
                           &names)) == 0,
          "a link");
}

/// Calls visit(path inside the group, dataset) for each dataset under a group. Refuses soft and
/// external links.
template <class Visit>
void for_each_dataset(hid_t file, const char* group_name, Visit visit) {
  const Handle group(H5Gopen2(file, group_name, H5P_DEFAULT));
  std::vector<std::string> names;
  require(check(H5Lvisit(group, H5_INDEX_NAME, H5_ITER_NATIVE, collect_hard_link, &names)) == 0,
          "a link");
  for (const std::string& name : names) {
    const Handle object(H5Oopen(group, name.c_str(), H5P_DEFAULT));
    if (H5Iget_type(object) == H5I_DATASET) visit(name, object);
  }
}

/// The attributes of a group, which may be absent.
std::map<std::string, std::string> get_texts(hid_t file, const char* group_name) {
  using Texts = std::map<std::string, std::string>;
  if (check(H5Lexists(file, group_name, H5P_DEFAULT)) == 0) return {};
  const auto collect = [](hid_t, const char* name, const H5A_info_t*, void* texts) {
    static_cast<Texts*>(texts)->emplace(name, "");
    return 0;
  };
  const Handle group(H5Gopen2(file, group_name, H5P_DEFAULT));
  Texts texts;
  check(H5Aiterate2(group, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, collect, &texts));
  for (auto& [key, value] : texts) {
    char* text = get_attribute<char*>(group, key, hdf5::text_type());
    if (text != nullptr) value = text;
    H5free_memory(text);
  }
  return texts;
}

CheckpointState get_state(hid_t file, int64_t bytes) {
  const auto get_text = [&](const std::string& name) {
    auto text = get_array<std::string>(file, name, H5T_STD_U8LE, bytes);
    bytes -= std::ssize(text);
    return text;
  };
  CheckpointState state{.step = get_count(file, "step"),
                        .updates = get_count(file, "updates"),
                        .tokens = get_count(file, "tokens"),
                        .loss_scale = get_attribute<double>(file, "loss_scale", H5T_IEEE_F64LE),
                        .good_steps = get_count(file, "good_steps")};
  state.data_position = get_text("data_position.json");
  state.config = get_text("config.json");
  state.deck = get_text("deck.ini");
  state.settings = get_texts(file, "settings");
  state.records = get_texts(file, "records");
  state.required = get_texts(file, "required");
  for_each_dataset(file, "files", [&](const std::string& name, hid_t) {
    state.side_files[name] = get_text("files/" + name);
  });
  return state;
}

NamedTensor checked_tensor(std::string name, std::vector<int64_t> shape) {
  int64_t room = most_values;
  for (const int64_t length : shape) {
    require(length >= 0 && length <= room, "the shape of a tensor");
    room /= std::max<int64_t>(length, 1);
  }
  return {std::move(name), std::move(shape)};
}

/// Format 1 has no table, so each virtual dataset is asked for its shape and its place.
std::vector<NamedTensor> get_tensors_of_format_1(hid_t file) {
  std::multimap<std::pair<int64_t, int64_t>, NamedTensor> ordered;
  for (const char* group : {"model", "optimizer"}) {
    for_each_dataset(file, group, [&](const std::string& name, hid_t dataset) {
      const Handle space(H5Dget_space(dataset));
      std::vector<hsize_t> extent(check(H5Sget_simple_extent_ndims(space)));
      check(H5Sget_simple_extent_dims(space, extent.data(), nullptr));
      const NamedTensor tensor =
          checked_tensor(fmt::format("{}/{}", group, name), {extent.begin(), extent.end()});
      ordered.emplace(std::pair(get_count(dataset, "first_value"), tensor.size()), tensor);
    });
  }
  std::vector<NamedTensor> tensors;
  int64_t end = 0;
  for (auto& [range, tensor] : ordered) {
    require(range.first == end, "the place of " + tensor.name);
    end += range.second;
    tensors.push_back(std::move(tensor));
  }
  return tensors;
}

std::vector<NamedTensor> get_tensor_table(hid_t storage, int64_t bytes) {
  const auto names = get_array<std::string>(storage, "tensor_names", H5T_STD_U8LE, bytes);
  const auto shapes =
      get_array<std::vector<int64_t>>(storage, "tensor_shapes", H5T_STD_I64LE, bytes);
  std::vector<NamedTensor> tensors;
  auto shape = shapes.begin();
  for (size_t name = 0; name < names.size(); name += tensors.back().name.size() + 1) {
    require(shape != shapes.end() && *shape >= 0 && *shape < shapes.end() - shape, "tensor_shapes");
    const auto end = shape + 1 + *shape;
    tensors.push_back(checked_tensor(&names[name], {shape + 1, end}));
    shape = end;
  }
  return tensors;
}

void check_tensors(const std::vector<NamedTensor>& tensors) {
  std::unordered_set<std::string_view> names(tensors.size());
  int64_t total = 0;
  for (const NamedTensor& tensor : tensors) {
    total += tensor.size();
    require(total <= most_values && names.insert(tensor.name).second, "the list of tensors");
  }
}

void get_storage(hid_t file, int64_t bytes, Index& index) {
  const Handle storage(H5Gopen2(file, "storage", H5P_DEFAULT));
  check_links(storage);
  std::vector<NamedTensor> tensors = index.state.format_version == 1
                                         ? get_tensors_of_format_1(file)
                                         : get_tensor_table(storage, bytes);
  check_tensors(tensors);
  const int64_t shard_values = get_count(storage, "shard_values");
  const int64_t block_values = get_count(storage, "block_values");
  require(shard_values > 0, "shard_values");
  require(block_values > 0 && block_values <= most_block_values, "block_values");
  index.layout = StreamLayout(std::move(tensors), shard_values, block_values);

  using Checksums = std::vector<uint32_t>;
  ShardHeaders& headers = index.headers;
  headers.bytes = get_array<std::vector<int64_t>>(storage, "header_bytes", H5T_STD_I64LE, bytes);
  headers.checksums = get_array<Checksums>(storage, "header_crc32", H5T_STD_U32LE, bytes);
  index.block_checksums = get_array<Checksums>(storage, "block_crc32", H5T_STD_U32LE, bytes);
  const int64_t shards = index.layout.shards().count();
  require(std::ssize(headers.bytes) == shards, "header_bytes");
  require(std::ssize(headers.checksums) == shards, "header_crc32");
  require(std::ssize(index.block_checksums) == index.layout.blocks().count(), "block_crc32");
  for (const int64_t size : headers.bytes) {
    require(size >= 0 && size <= shard_header_room, "header_bytes");
  }
}

}  // namespace

Index read_index(const File& index_file) {
  const std::filesystem::path& path = index_file.path();
  const SealedImage sealed = read_sealed(index_file);
  if (sealed.version > checkpoint_format_version) {
    refuse(
        "{} has checkpoint format version {}, and this weft reads up to version {}. "
        "Use a newer weft.",
        path.string(), sealed.version, checkpoint_format_version);
  }
  try {
    const auto lock = hdf5::lock_library();
    const Handle file = hdf5::open_in_memory(sealed.image);
    check_links(file);
    Index index{.state = get_state(file, std::ssize(sealed.image))};
    index.state.format_version = sealed.version;
    if (sealed.version == 1) migrate_json_files(index.state);
    for (const auto& [feature, description] : index.state.required) {
      if (std::ranges::count(known_features, feature) > 0) continue;
      refuse("{} needs the feature '{}' ({}), which this weft does not have. Use a newer weft.",
             path.string(), feature, description);
    }
    get_storage(file, std::ssize(sealed.image), index);
    return index;
  } catch (const hdf5::LibraryError& error) {
    throw DamagedCheckpoint(fmt::format("{} is malformed ({})", path.string(), error.what()));
  }
}

}  // namespace weft::checkpoint
