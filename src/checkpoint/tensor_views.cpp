// 60 layers of 256 experts and their moments are 138,000 tensors. The HDF5 library takes 14 s to
// create that many virtual datasets, and 4 s even for empty plain ones, so these datasets and their
// groups are encoded here. Each function names its structure in the HDF5 File Format
// Specification 3.0. Addresses and lengths take 8 bytes, and everything is aligned to 8 bytes.
#include "checkpoint/tensor_views.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <limits>
#include <map>
#include <numeric>
#include <span>
#include <string_view>
#include <vector>

#include "io/file.h"

namespace weft::checkpoint {
namespace {

constexpr int64_t no_address = -1;
constexpr int64_t superblock_bytes = 96;
/// A file declares the capacity of its B-tree nodes and leaves. The leaves are made large enough
/// that each group's B-tree is a single node with at most this many leaves.
constexpr int64_t node_children = 128;
constexpr int64_t most_leaf_links = 65534;
constexpr int64_t mappings_per_heap = 256;

/// Little-endian fields, one after another.
struct Fields {
  std::string bytes;

  int64_t size() const { return std::ssize(bytes); }
  Fields& raw(std::string_view text) {
    bytes += text;
    return *this;
  }
  Fields& u8(int64_t value) { return raw(bytes_of(&value).substr(0, 1)); }
  Fields& u16(int64_t value) { return raw(bytes_of(&value).substr(0, 2)); }
  Fields& u32(int64_t value) { return raw(bytes_of(&value).substr(0, 4)); }
  Fields& u64(int64_t value) { return raw(bytes_of(&value)); }
  Fields& text(std::string_view text) { return raw(text).u8(0); }
  Fields& pad_to(int64_t end) {
    bytes.resize(end);
    return *this;
  }
  Fields& align() { return pad_to(round_up(size(), 8)); }
};

/// Bob Jenkins's lookup3 hash, which is HDF5's checksum of metadata. `bytes` is not empty.
uint32_t lookup3(std::string_view bytes) {
  std::array<uint32_t, 3> state{};
  state.fill(0xdeadbeef + static_cast<uint32_t>(bytes.size()));
  while (true) {
    std::array<uint32_t, 3> words{};
    const size_t count = std::min(bytes.size(), sizeof words);
    std::memcpy(words.data(), bytes.data(), count);
    bytes.remove_prefix(count);
    for (size_t word = 0; word < 3; ++word) state[word] += words[word];
    if (bytes.empty()) break;
    for (size_t turn = 0; const int shift : {4, 6, 8, 16, 19, 4}) {
      uint32_t& before = state[(turn + 2) % 3];
      state[turn % 3] = (state[turn % 3] - before) ^ std::rotl(before, shift);
      before += state[(turn + 1) % 3];
      ++turn;
    }
  }
  for (size_t turn = 2; const int shift : {14, 11, 25, 16, 4, 14, 24}) {
    const uint32_t before = state[(turn + 2) % 3];
    state[turn % 3] = (state[turn % 3] ^ before) - std::rotl(before, shift);
    ++turn;
  }
  return state[2];
}

/// Appends a hyperslab selection (version 2): the largest box that starts at element `first` in
/// row-major order, is unbroken in that order, and has at most `most` elements. Returns its size.
int64_t put_selection(Fields& out, std::span<const int64_t> shape, int64_t first, int64_t most) {
  if (shape.empty()) {
    out.u32(3).u32(1).u64(0);  // A scalar has the selection "all".
    return 1;
  }
  out.u32(2).u32(2).u8(1).u32(4 + 32 * std::ssize(shape)).u32(std::ssize(shape));
  int64_t slice = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  int64_t size = 1;
  for (const int64_t length : shape) {
    slice /= length;
    const int64_t start = first / slice;
    first %= slice;
    const int64_t block = first != 0 ? 1 : std::clamp<int64_t>(most / slice, 1, length - start);
    out.u64(start).u64(1).u64(1).u64(block);
    size *= block;
  }
  return size;
}

/// The global heap block of a virtual dataset, which maps ranges of the shards to boxes of it.
std::string mappings_of(const StreamLayout& layout, size_t tensor) {
  const Range whole = layout.range_of(tensor);
  Fields mappings;
  int64_t count = 0;
  layout.shards().split(whole, [&](int64_t shard, Range part) {
    const Range held = layout.shards().part(shard);
    for (int64_t first = part.first; first < part.end(); ++count) {
      Fields box;
      const int64_t size = put_selection(box, layout.tensors()[tensor].shape, first - whole.first,
                                         part.end() - first);
      mappings.text(".").text(
          fmt::format("/{}/{}/{}", shard_links, shard_name(shard), shard_dataset));
      put_selection(mappings, std::span(&held.count, 1), first - held.first, size);
      mappings.raw(box.bytes);
      first += size;
    }
  });
  Fields block;
  block.u8(0).u64(count).raw(mappings.bytes);
  return block.u32(lookup3(block.bytes)).bytes;
}

class ViewEncoder {
 public:
  explicit ViewEncoder(const StreamLayout& layout)
      : layout_(layout),
        leaf_links_(round_up(std::ssize(layout.tensors()) / node_children + 1, 8)) {
    expect(leaf_links_ <= most_leaf_links, "fewer than 8 million tensors");
  }

  std::string encode() {
    file_.pad_to(superblock_bytes);
    std::vector<Link> links;
    for (size_t first = 0; first < layout_.tensors().size(); first += mappings_per_heap) {
      const size_t end = std::min<size_t>(first + mappings_per_heap, layout_.tensors().size());
      const int64_t heap = put_global_heap(first, end);
      for (size_t tensor = first; tensor < end; ++tensor) {
        const auto object = static_cast<int64_t>(tensor - first + 1);
        links.push_back({layout_.tensors()[tensor].name, put_dataset(tensor, heap, object)});
      }
    }
    const int64_t root = put_group(links);

    Fields superblock;  // Version 0.
    superblock.raw("\x89HDF\r\n\x1a\n").u32(0).u8(0).u8(8).u8(8).u8(0);
    superblock.u16(leaf_links_ / 2).u16(node_children / 2).u32(0);
    superblock.u64(0).u64(no_address).u64(file_.size()).u64(no_address).u64(0).u64(root);
    return std::move(file_.bytes.replace(0, superblock.bytes.size(), superblock.bytes));
  }

 private:
  struct Link {
    std::string_view path;
    int64_t address = 0;
  };

  /// A global heap collection with one object for each of these tensors.
  int64_t put_global_heap(size_t first, size_t end) {
    constexpr int64_t header_bytes = 16;
    constexpr int64_t least_bytes = 4096;
    Fields objects;
    for (size_t tensor = first; tensor < end; ++tensor) {
      const std::string block = mappings_of(layout_, tensor);
      objects.u64(static_cast<int64_t>(tensor - first + 1)).u64(std::ssize(block));
      objects.raw(block).align();
    }
    const int64_t address = file_.size();
    const int64_t bytes = std::max(least_bytes, objects.size() + 2 * header_bytes);
    file_.raw("GCOL").u32(1).u64(bytes).raw(objects.bytes);
    file_.u64(0).u64(bytes - header_bytes - objects.size());  // Object 0 is the free space.
    file_.pad_to(address + bytes);
    return address;
  }

  /// An object header (version 1). Each message is its type and its body.
  int64_t put_object(std::initializer_list<std::pair<int64_t, Fields&>> messages) {
    const int64_t address = file_.size();
    int64_t bytes = 0;
    for (const auto& [type, body] : messages) bytes += 8 + body.align().size();
    file_.u16(1).u16(std::ssize(messages)).u32(1).u64(bytes);
    for (const auto& [type, body] : messages)
      file_.u16(type).u16(body.size()).u32(0).raw(body.bytes);
    return address;
  }

  int64_t put_dataset(size_t tensor, int64_t heap, int64_t object) {
    const std::vector<int64_t>& shape = layout_.tensors()[tensor].shape;
    const Range range = layout_.range_of(tensor);
    Fields dataspace;
    dataspace.u8(1).u8(std::ssize(shape)).align().raw(bytes_of(shape.data(), shape.size()));
    Fields float32;
    float32.u32(0x1f2011).u32(4).u16(0).u16(32).u8(23).u8(8).u8(0).u8(23).u32(127);
    // An old HDF5 reads a missing shard as the fill value. Zeros would look like weights.
    const float missing = std::numeric_limits<float>::quiet_NaN();
    Fields fill_value;
    fill_value.u8(2).u8(3).u8(2).u8(1).u32(sizeof missing).raw(bytes_of(&missing));
    Fields virtual_layout;
    virtual_layout.u8(4).u8(3).u64(range.count > 0 ? heap : no_address).u32(object);
    Fields attribute;  // The sizes of its name, type and dataspace, then these, then the value.
    attribute.u16(1).u16(12).u16(12).u16(8).text("first_value").align();
    attribute.u32(0x0810).u32(8).u16(0).u16(64).align().u64(1).u64(range.first);
    return put_object(
        {{1, dataspace}, {3, float32}, {5, fill_value}, {8, virtual_layout}, {12, attribute}});
  }

  /// A group with a symbol table. Paths with a slash go into the groups that they name.
  int64_t put_group(const std::vector<Link>& paths) {
    std::vector<Link> links;
    std::map<std::string_view, std::vector<Link>> groups;
    for (const Link& link : paths) {
      const size_t slash = link.path.find('/');
      if (slash == std::string_view::npos) {
        links.push_back(link);
      } else {
        groups[link.path.substr(0, slash)].push_back({link.path.substr(slash + 1), link.address});
      }
    }
    for (const auto& [name, members] : groups) links.push_back({name, put_group(members)});
    std::ranges::sort(links, {}, &Link::path);

    Fields names;
    names.u64(0);  // The empty name, which is the first key of the B-tree.
    const int64_t tree = put_tree(links, names);
    const int64_t heap = file_.size();  // A local heap with no free space, and then its data.
    file_.raw("HEAP").u32(0).u64(names.size()).u64(1).u64(heap + 32).raw(names.bytes);
    Fields symbol_table;
    return put_object({{17, symbol_table.u64(tree).u64(heap)}});
  }

  /// A B-tree (version 1), whose leaves are symbol table nodes. The links' names are appended to
  /// `names`, and the key after each leaf is the offset of its last name.
  int64_t put_tree(std::span<const Link> links, Fields& names) {
    constexpr int64_t entry_bytes = 40;
    Fields node;
    node.raw("TREE").u16(0).u16(divide_up(std::ssize(links), leaf_links_));
    node.u64(no_address).u64(no_address).u64(0);
    for (int64_t first = 0; first < std::ssize(links); first += leaf_links_) {
      const int64_t count = std::min(leaf_links_, std::ssize(links) - first);
      const int64_t leaf = file_.size();
      int64_t name = 0;
      file_.raw("SNOD").u16(1).u16(count);
      for (const Link& link : links.subspan(first, count)) {
        name = names.size();
        names.text(link.path).align();
        const int64_t entry_end = file_.size() + entry_bytes;
        file_.u64(name).u64(link.address).pad_to(entry_end);
      }
      file_.pad_to(leaf + 8 + leaf_links_ * entry_bytes);
      node.u64(leaf).u64(name);
    }
    const int64_t address = file_.size();
    file_.raw(node.pad_to(32 + 16 * node_children).bytes);
    return address;
  }

  const StreamLayout& layout_;
  int64_t leaf_links_;
  Fields file_;
};

}  // namespace

std::string encode_tensor_views(const StreamLayout& layout) { return ViewEncoder(layout).encode(); }

}  // namespace weft::checkpoint
