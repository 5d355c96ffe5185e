#include <sys/stat.h>

#include <random>

#include "hub/weight_formats.h"
#include "hub/zip_writer.h"
#include "tests/hub/read_corners.h"
#include "tests/hub/tiny_model.h"
#include "tests/support/catch.h"
#include "tests/support/refusal.h"
#include "tests/support/temporary_folder.h"

namespace weft::testing {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using Cases = std::vector<std::pair<std::string, std::string>>;

/// Anything but a refusal fails the test.
std::string refusal_to_read(const fs::path& folder) {
  return refusal_of([&] { read_corners(folder); });
}

struct ModelFolder : TemporaryFolder {
  ModelFolder() { write("config.json", tiny_config()); }

  std::string refusal_with(const std::string& name, const std::string& bytes) const {
    fs::remove(path() / name);
    write(name, bytes);
    return refusal_to_read(path());
  }
};

std::string safetensors_of(const std::string& header, size_t data_bytes) {
  const int64_t length = std::ssize(header);
  return std::string(bytes_of(&length)) + header + std::string(data_bytes, '\0');
}

/// A file in torch's legacy format whose one storage, "0", has six floats.
std::string legacy_of(const std::string& pickle) {
  const int64_t count = 6;
  return "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.\x80\x02}."s +
         pickle + "]X\1\0\0\0"s + "0a." + std::string(bytes_of(&count)) + std::string(24, '\0');
}

std::string pickle_of_six() { return hub::state_dict_pickle({{"w", {2, 3}}}, DType::fp32); }

std::string replaced(std::string text, const std::string& old_part, const std::string& new_part) {
  const size_t at = text.find(old_part);
  REQUIRE(at != std::string::npos);
  return text.replace(at, old_part.size(), new_part);
}

TEST_CASE("a broken safetensors header is refused") {
  const std::string good = R"({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})";
  const auto with = [&](const std::string& old_part, const std::string& new_part) {
    return safetensors_of(replaced(good, old_part, new_part), 8);
  };
  const ModelFolder folder;
  CHECK(folder.refusal_with("model.safetensors", safetensors_of(good, 8)).empty());
  const Cases cases = {
      {"", "cut off"},
      {std::string(16, '\xff'), "cut off in its header"},
      {safetensors_of(good, 7), "cut off in w"},
      {safetensors_of(good, 9), "goes on after"},
      {safetensors_of(std::string(100000, '['), 0), "nested"},
      {safetensors_of(std::string(17 << 20, ' '), 0), "at most 16.0 MiB"},
      {safetensors_of("[]", 0), "not a JSON object"},
      {safetensors_of(R"({"w": 1})", 0), "shape"},
      {with("[2]", "[3]"), "do not fit"},
      {with("[2]", "[-2]"), "counts"},
      {with("[2]", "[4294967296, 4294967296]"), "impossible shape"},
      {with("[2]", "[1, 1, 1, 1, 1, 1, 1, 1, 2]"), "dimensions"},
      {with("[0, 8]", "[8, 16]"), "gap"},
      {with("[0, 8]", "[18446744073709551608, 0]"), "counts"},
      {with("F32", "F4"), "'F4'"},
      {with("\"w\"", R"("\u001b[2J")"), "'\\x1b[2J'"},
      {with("}}", R"(}, "v": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})"),
       "overlaps"}};
  for (const auto& [bytes, expected] : cases) {
    CHECK_THAT(folder.refusal_with("model.safetensors", bytes), ContainsSubstring(expected));
  }
}

TEST_CASE("a pickle that is not a plain dict of tensors is refused") {
  const std::string good = pickle_of_six();
  const ModelFolder folder;
  CHECK(folder.refusal_with("pytorch_model.bin", legacy_of(good)).empty());
  const Cases cases = {
      {"cbuiltins\nprint\n)R.", "asks to call 'builtins.print'"},
      {"\x80\x04.", "protocol 4"},
      {"N\x81.", "opcode 0x81"},
      {"N.", "does not hold a dict"},
      {"}q\0U\1wh\0s."s, "'w' is not a tensor"},
      {"Nr\xff\xff\xff\xff.", "does not hold a dict"},
      {"h\x07.", "malformed"},
      {"X\xff\xff\xff\x7f.", "cut off"},
      {"N" + std::string(200000, '\x85') + ".", "does not hold a dict"},
      {std::string(2000001, '('), "operations"},
      {replaced(good, "J\2\0\0\0"s, "J\3\0\0\0"s), "w reaches beyond its storage"},
      {replaced(good, "QJ\0\0\0\0"s, "QJ\1\0\0\0"s), "w reaches beyond its storage"},
      {replaced(good, "QJ\0\0\0\0"s, "QJ\xff\xff\xff\xff"), "malformed"},
      {replaced(good, "J\6\0\0\0"s, "J\7\0\0\0"s), "storages differ"},
      {good.substr(0, good.size() - 1) + good.substr(good.find('(')), "names 'w' twice"},
      {replaced(good, "FloatStorage", "QInt8Storage"), "'QInt8Storage'"}};
  for (const auto& [pickle, expected] : cases) {
    CHECK_THAT(folder.refusal_with("pytorch_model.bin", legacy_of(pickle)),
               ContainsSubstring(expected));
  }
}

TEST_CASE("a broken zip archive is refused") {
  const ModelFolder folder;
  const auto refusal = [&](const Cases& contents) {
    std::vector<hub::ZipEntry> entries;
    entries.reserve(contents.size());
    for (const auto& [name, bytes] : contents) entries.push_back(hub::ZipEntry::of(name, bytes));
    hub::write_zip(folder.path() / "pytorch_model.bin", entries);
    return refusal_to_read(folder.path());
  };
  const std::pair pickle{"m/data.pkl"s, pickle_of_six()};
  CHECK_THAT(refusal({{"m/version", "3"}}), ContainsSubstring("no data.pkl"));
  CHECK_THAT(refusal({{"m/data.pkl", ""}}), ContainsSubstring("its pickle is cut off"));
  CHECK_THAT(refusal({pickle, {"m/byteorder", "big"}}), ContainsSubstring("little-endian"));
  CHECK_THAT(refusal({pickle}), ContainsSubstring("the data of w is missing"));
  CHECK_THAT(refusal({pickle, {"m/data/0", std::string(23, 'x')}}), ContainsSubstring("cut off"));
  CHECK(refusal({pickle, {"m/data/0", std::string(24, 'x')}}).empty());
  const std::string whole = content_of(folder.path() / "pytorch_model.bin");
  CHECK_THAT(folder.refusal_with("pytorch_model.bin", whole.substr(0, whole.size() - 30)),
             ContainsSubstring("zip directory"));
  std::string many_ends = whole;
  for (int copy = 0; copy < 2900; ++copy) many_ends += whole.substr(whole.size() - 22);
  CHECK_THAT(folder.refusal_with("pytorch_model.bin", many_ends), ContainsSubstring("many ends"));

  const auto refusal_with = [&](const std::string& old_part, const std::string& new_part) {
    return folder.refusal_with("pytorch_model.bin", replaced(whole, old_part, new_part));
  };
  CHECK_THAT(refusal_with("xxxx", "xxxy"), ContainsSubstring("w does not match its checksum"));
  CHECK_THAT(refusal_with("cpu", "gpu"), ContainsSubstring("data.pkl' does not match"));
}

TEST_CASE("a zip directory beyond the limit is refused unread") {
  const auto bytes = [](auto number) { return std::string(bytes_of(&number)); };
  const std::string body = "PK\3\4" + std::string(17 << 20, '\0');
  const auto end_record = [&](uint32_t size) {
    return "PK\5\6" + std::string(8, '\0') + bytes(size) + std::string(6, '\0');
  };
  const auto zip64_records = [&](int64_t size) {
    return "PK\6\6" + std::string(36, '\0') + bytes(size) + bytes(int64_t{0}) + "PK\6\7" +
           bytes(0) + bytes(std::ssize(body)) + bytes(1) + end_record(0);
  };
  const ModelFolder folder;
  const Cases cases = {{end_record(17 << 20), "zip directory of 17.0 MiB; weft reads at most 16"},
                       {zip64_records(17 << 20), "zip directory of 17.0 MiB"},
                       {zip64_records(-1), "impossible size"}};
  for (const auto& [end, expected] : cases) {
    CHECK_THAT(folder.refusal_with("pytorch_model.bin", body + end), ContainsSubstring(expected));
  }
}

TEST_CASE("an index leads only to files in its folder, which may be links") {
  const TemporaryFolder cache;
  export_model(tiny_model(), cache.path(), {});
  const fs::path outside = cache.path() / "model.safetensors";
  const ModelFolder folder;
  fs::create_symlink(outside, folder.path() / "linked");
  fs::create_symlink(outside, folder.path() / "again");
  REQUIRE(mkfifo((folder.path() / "pipe").c_str(), 0600) == 0);
  const auto refusal = [&](const std::string& map) {
    return folder.refusal_with("model.safetensors.index.json", R"({"weight_map": )" + map + "}");
  };
  const auto head_in = [](const std::string& file) {
    return R"({"lm_head.weight": ")" + file + "\"}";
  };
  CHECK(refusal(R"({"lm_head.weight": "linked", "model.norm.weight": ".//linked"})").empty());
  const Cases cases = {
      {head_in(outside), "not a file inside its folder"},
      {head_in(fs::relative(outside, folder.path())), "not a file inside its folder"},
      {head_in("linked\\u0000x"), "not a file inside its folder"},
      {head_in("pipe"), "not a regular file"},
      {head_in("absent"), "No such file"},
      {R"({"other": "linked"})", "puts 'other' in linked, which lacks it"},
      {R"({"lm_head.weight": "linked", "model.norm.weight": "again"})", "stored twice"},
      {R"({"w": 1})", "names no file"},
      {"[]", "no weight_map"}};
  for (const auto& [map, expected] : cases) CHECK_THAT(refusal(map), ContainsSubstring(expected));
}

std::string mutated(std::string bytes, std::mt19937& random) {
  for (auto edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
    const size_t at = random() % bytes.size();
    const size_t length = 1 + random() % 8;
    switch (random() % 8) {
      case 0:
        bytes.erase(at, length);
        break;
      case 1:
        bytes.insert(at, bytes.substr(random() % bytes.size(), length));
        break;
      case 2:
        bytes.replace(at, length, length, random() % 2 == 0 ? '\xff' : '\0');
        break;
      case 3:
        bytes[at] = static_cast<char>('0' + random() % 10);
        break;
      default:
        bytes[at] = static_cast<char>(random());
    }
  }
  return bytes;
}

TEST_CASE("a file with random damage is read or refused") {
  const TemporaryFolder source;
  const std::vector<NamedTensor> tensors = {{"model.norm.weight", {4}},
                                            {"lm_head.weight", {11, 4}}};
  const ModelFiles model = tiny_model();
  hub::write_torch_file(source.path() / "zip", {model.weights.get(), tensors});
  export_model(model, source.path(), {});
  const Cases seeds = {{"model.safetensors", content_of(source.path() / "model.safetensors")},
                       {"pytorch_model.bin", content_of(source.path() / "zip")},
                       {"pytorch_model.bin", legacy_of(pickle_of_six())}};
  constexpr int rounds = 2000;
  std::mt19937 random(1);
  for (const auto& [name, bytes] : seeds) {
    const ModelFolder folder;
    int refused = 0;
    for (int round = 0; round < rounds; ++round) {
      refused += folder.refusal_with(name, mutated(bytes, random)).empty() ? 0 : 1;
    }
    CHECK(refused > rounds / 2);
    CHECK(refused < rounds);
  }
}

}  // namespace
}  // namespace weft::testing
