#include <algorithm>
#include <map>
#include <set>

#include "hub/pickle.h"
#include "hub/weight_formats.h"
#include "hub/zip_reader.h"

namespace weft::hub {
namespace {

using Kind = Pickled::Kind;
using std::filesystem::path;

constexpr std::string_view zip_magic = "PK\x03\x04";
constexpr std::string_view legacy_magic =
    "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// The memory that one or more tensors are views of.
struct Storage {
  StoredType type;
  int64_t count = 0;
  std::vector<StoredTensor> views;  ///< Their offsets count from the start of the storage.

  int64_t bytes() const { return count * type.bytes; }
};

/// Checks that a pickle is a dict of tensors, and groups them by the key of their storage.
class StateDict {
 public:
  StateDict(const Pickled& root, const path& file) : file_(file) {
    if (root.kind != Kind::dict) refuse("{} does not hold a dict of tensors.", file.string());
    // A pickle can repeat a long name in two bytes, so repeats are refused before they use memory.
    std::set<std::string_view> names;
    for (size_t at = 0; at < root.items.size(); at += 2) {
      name_ = text_of(*root.items[at]);
      if (!names.insert(root.items[at]->text).second) {
        refuse_broken(file, "its pickle names " + shown(name_) + " twice");
      }
      add(*root.items[at + 1]);
    }
  }

  std::map<std::string, Storage> take() { return std::move(storages_); }

 private:
  void add(const Pickled& value) {
    const bool wrapped = value.text.ends_with("_rebuild_parameter") && !value.items.empty();
    const Pickled& call = wrapped ? *value.items[0] : value;
    if (call.kind != Kind::call) {
      refuse("{}: {} is not a tensor. Save the model's state_dict() alone.", file_.string(),
             shown(name_));
    }
    // A seventh argument would mark the values as negated or conjugated.
    require(call.text.ends_with("_rebuild_tensor_v2") && call.items.size() == 6);
    Storage& storage = storage_of(*call.items[0]);
    const int64_t first = count_of(*call.items[1]);
    StoredTensor view{.tensor = {name_, counts_of(*call.items[2])},
                      .type = storage.type,
                      .strides = counts_of(*call.items[3]),
                      .offset = first * storage.type.bytes};
    check_limits(view.tensor, file_);
    require(view.strides.size() == view.tensor.shape.size());
    if (!fits(view, storage.count - first)) {
      refuse_broken(file_, name_ + " reaches beyond its storage");
    }
    storage.views.push_back(std::move(view));
  }

  static bool fits(const StoredTensor& view, int64_t elements) {
    if (view.tensor.size() == 0) return true;
    int64_t room = elements - 1;
    for (size_t axis = 0; axis < view.strides.size() && room >= 0; ++axis) {
      const int64_t steps = view.tensor.shape[axis] - 1;
      if (steps > 0 && view.strides[axis] > room / steps) return false;
      room -= steps * view.strides[axis];
    }
    return room >= 0;
  }

  /// A persistent id is ("storage", class, key, device, count). Legacy files append a None.
  Storage& storage_of(const Pickled& id) {
    require(id.kind == Kind::persistent &&
            (id.items.size() == 5 || (id.items.size() == 6 && id.items[5]->kind == Kind::none)));
    const Storage wanted{.type = type_of(*id.items[1]), .count = count_of(*id.items[4])};
    Storage& storage = storages_.try_emplace(text_of(*id.items[2]), wanted).first->second;
    require(storage.bytes() == wanted.bytes() &&
            storage.type.torch_storage == wanted.type.torch_storage);
    return storage;
  }

  StoredType type_of(const Pickled& value) const {
    constexpr std::string_view module = "torch\n";
    require(value.kind == Kind::global && value.text.starts_with(module));
    const std::string_view name = value.text.substr(module.size());
    for (const StoredType& type : stored_types) {
      if (!name.empty() && type.torch_storage == name) return type;
    }
    refuse("{}: {} is in a {}, but weights must be fp32, bf16, fp16 or fp64.", file_.string(),
           shown(name_), shown(name));
  }

  std::string text_of(const Pickled& value) const {
    require(value.kind == Kind::text && std::ssize(value.text) <= max_name_bytes);
    return std::string(value.text);
  }

  int64_t count_of(const Pickled& value) const {
    require(value.kind == Kind::integer && value.integer >= 0 && value.integer <= max_elements);
    return value.integer;
  }

  std::vector<int64_t> counts_of(const Pickled& value) const {
    require(value.kind == Kind::tuple && std::ssize(value.items) <= max_dimensions);
    std::vector<int64_t> counts(value.items.size());
    std::ranges::transform(value.items, counts.begin(),
                           [&](auto* item) { return count_of(*item); });
    return counts;
  }

  void require(bool condition) const {
    if (!condition) refuse_broken(file_, "its pickle is malformed at or after " + shown(name_));
  }

  const path& file_;
  std::string name_;
  std::map<std::string, Storage> storages_;
};

std::optional<std::string> read_record(ZipReader& zip, const std::string& name, const path& file) {
  const std::optional<ZipReader::Entry> entry = zip.find(name);
  if (!entry) return std::nullopt;
  check_header_size(entry->size, "a record " + shown(name), file);
  zip.verify(entry->index, shown(name));
  std::string bytes(entry->size, '\0');
  zip.read(entry->index, 0, bytes);
  return bytes;
}

std::vector<StoredTensor> list_zip(const File& input) {
  const path& file = input.path();
  ZipReader zip(input);
  const std::string first = zip.first_name();
  const std::string folder = first.substr(0, first.find('/') + 1);
  if (read_record(zip, folder + "byteorder", file).value_or("little") != "little") {
    refuse("{} is not little-endian. Load it with torch.load and save it again.", file.string());
  }
  const std::optional<std::string> pickle = read_record(zip, folder + "data.pkl", file);
  if (!pickle) refuse_broken(file, "it has no data.pkl");

  Unpickler unpickler(*pickle, file);
  std::vector<StoredTensor> tensors;
  for (auto& [key, storage] : StateDict(unpickler.next(), file).take()) {
    const std::optional<ZipReader::Entry> entry = zip.find(fmt::format("{}data/{}", folder, key));
    if (!entry || entry->size < storage.bytes()) {
      refuse_broken(file, "the data of " + storage.views[0].tensor.name + " is missing or cut off");
    }
    for (StoredTensor& view : storage.views) {
      view.zip_entry = entry->index;
      tensors.push_back(std::move(view));
    }
  }
  return tensors;
}

/// The legacy format has five pickles: a magic number, a version, system information, the state
/// dict and the storages' keys. Each storage follows, as a count and then its elements.
std::vector<StoredTensor> list_legacy(const File& file) {
  const std::string head = file.read_up_to(std::min(file.size(), max_header_bytes));
  Unpickler unpickler(head, file.path());
  for (int skipped = 0; skipped < 3; ++skipped) unpickler.next();
  std::map<std::string, Storage> storages = StateDict(unpickler.next(), file.path()).take();
  const Pickled& keys = unpickler.next();

  std::vector<StoredTensor> tensors;
  int64_t offset = unpickler.position();
  for (const Pickled* key : keys.items) {
    auto found = storages.extract(std::string(key->text));
    if (found.empty() || read_int64(file, offset) != found.mapped().count) {
      refuse_broken(file.path(), "its storages differ from what its tensors say");
    }
    offset += static_cast<int64_t>(sizeof(int64_t));
    for (StoredTensor& view : found.mapped().views) {
      view.offset += offset;
      tensors.push_back(std::move(view));
    }
    offset += found.mapped().bytes();
    if (offset > file.size()) {
      refuse_broken(file.path(), "it is cut off in " + tensors.back().tensor.name);
    }
  }
  if (!storages.empty()) refuse_broken(file.path(), "a tensor's storage is missing");
  return tensors;
}

}  // namespace

std::vector<StoredTensor> list_torch_file(const File& file) {
  const std::string start = file.read_up_to(std::ssize(legacy_magic));
  if (start.starts_with(zip_magic)) return list_zip(file);
  if (start == legacy_magic) return list_legacy(file);
  refuse_broken(file.path(), "it does not start as the files of torch.save do");
}

}  // namespace weft::hub
