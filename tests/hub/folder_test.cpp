#include <fmt/ranges.h>

#include <set>

#include "hub/staging.h"
#include "hub/strict_weights.h"
#include "hub/tensor_matching.h"
#include "tests/hub/tiny_model.h"
#include "tests/support/catch.h"
#include "tests/support/refusal.h"
#include "tests/support/temporary_folder.h"

namespace weft::testing {
namespace {

namespace fs = std::filesystem;

const std::string embedding = "model.embed_tokens.weight";
const std::string head = "lm_head.weight";

std::string listing(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return fmt::format("{}", fmt::join(names, " "));
}

TEST_CASE("any box of an export reads back, in each format and type") {
  const auto format = GENERATE(WeightFormat::safetensors, WeightFormat::torch);
  const auto dtype = GENERATE(DType::fp32, DType::bf16, DType::fp16);
  // The embedding is larger than the buffers of both the writer and the reader.
  const ModelFiles model = tiny_model({"vocab_size=20011", "hidden_size=60"});
  const TemporaryFolder folder;
  const ExportSummary summary = export_model(
      model, folder.path(), {.format = format, .dtype = dtype, .max_shard_bytes = 100'000});
  CHECK(summary.shards == 3);

  const ModelFiles copy = open_hub_model(folder.path(), "");
  REQUIRE(copy.weights->tensors() == model.weights->tensors());
  for (const NamedTensor& tensor : model.weights->tensors()) {
    const int64_t rows = tensor.rows();
    const int64_t cols = tensor.cols();
    for (const Box& box : {Box{0, 0, rows, cols}, Box{rows / 2, 0, rows - rows / 2, cols},
                           Box{rows / 3, 1, rows / 50 + 1, cols - 3}, Box{rows, 0, 0, cols}}) {
      const int64_t gap = box.col * 2;
      CHECK((values_of(*copy.weights, tensor.name, box, gap) ==
             values_of(*model.weights, tensor.name, box, gap)));
    }
  }
}

TEST_CASE("loading names each tensor that is missing, extra or misshapen") {
  PatternSource files(tiny_config());
  const auto refusal = [&] {
    return refusal_of(
        [&] { StrictWeights(files, parse_model_config(tiny_config()), "x").tensors(); });
  };
  files.entries["model.layers.0.self_attn.rotary_emb.inv_freq"] = {{1}};
  CHECK(refusal().empty());
  files.entries.erase("model.norm.weight");
  files.entries["lm_head.bias"] = {{2, 4}};
  CHECK_THAT(refusal(), ContainsSubstring("Missing: model.norm.weight. Unexpected: lm_head.bias."));
  files.entries[embedding].shape = {4, 11};
  CHECK_THAT(refusal(), ContainsSubstring(embedding + " is [4, 11], and should be [11, 4]"));
}

TEST_CASE("the prefix and the head may be absent, and a tied matrix has either name") {
  const ModelConfig untied = parse_model_config(tiny_config());
  const ModelConfig tied = parse_model_config(tiny_config({"tie_word_embeddings=true"}));
  PatternSource files(tiny_config());
  const Box whole{0, 0, 11, 4};
  const std::vector<float> expected = values_of(files, embedding, whole);

  SECTION("headless") {
    const auto named = std::exchange(files.entries, {});
    for (const auto& [name, entry] : named) {
      if (name != head) files.entries[name.substr(top_prefix(untied).size())] = entry;
    }
    StrictWeights weights(files, untied, "x");
    CHECK(weights.headless());
    CHECK(weights.absent() == std::vector{head});
    CHECK_FALSE(weights.has(head));
    CHECK(values_of(weights, embedding, whole) == expected);
  }
  SECTION("tied") {
    CHECK_THAT(refusal_of([&] { StrictWeights(files, tied, "x").tensors(); }),
               ContainsSubstring("tie_word_embeddings"));
    files.entries[head] = files.entries[embedding];
    CHECK(StrictWeights(files, tied, "x").tensors() == named_tensors(tied));
    files.entries.erase(embedding);
    StrictWeights weights(files, tied, "x");
    CHECK(values_of(weights, embedding, whole) == expected);
  }
}

TEST_CASE("weights are looked up by variant, safetensors first") {
  const TemporaryFolder folder;
  const auto refusal = [&](const std::string& variant) {
    return refusal_of([&] { open_hub_model(folder.path(), variant); });
  };
  const fs::path config = folder.write("config.json", tiny_config());
  CHECK_THAT(refusal(""), ContainsSubstring("holds no weights"));
  CHECK_FALSE(open_hub_model(config, "").weights);
  CHECK_THAT(refusal_of([&] { export_model(tiny_model(), folder.path(), {}); }),
             ContainsSubstring("already holds a different config.json"));
  fs::remove(config);

  export_model(tiny_model(), folder.path(), {.max_shard_bytes = 500, .variant = "a"});
  CHECK(refusal("").empty());
  CHECK_THAT(refusal("b"), ContainsSubstring("no variant 'b', only 'a'"));
  export_model(tiny_model(), folder.path(), {.format = WeightFormat::torch, .variant = "b"});
  CHECK_THAT(refusal(""), ContainsSubstring("the variants 'a', 'b'"));
  CHECK(refusal("b").empty());

  folder.write("pytorch_model.a.bin", "not read");
  CHECK(refusal("a").empty());
  folder.write("model.a.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  CHECK_THAT(refusal("a"), ContainsSubstring("git lfs pull"));
}

TEST_CASE("side files are the tokenizer's and the code that auto_map leads to") {
  const TemporaryFolder folder;
  const fs::path config = folder.write("config.json", R"({"auto_map": {"A": "modeling.A"}})");
  folder.write("modeling.py", "from .layers import B\nfrom . import helpers\n");
  folder.write("layers.py", "from .modeling import A\nfrom ..outside import C\n");
  folder.write("tokenizer_config.json", R"({"auto_map": {"T": ["words.T", null]}})");
  for (const char* name : {"helpers.py", "words.py", "unrelated.py", "notes.txt", "vocab.txt",
                           "additional_chat_templates/tools.jinja"}) {
    folder.write(name, name);
  }
  ModelFiles model = tiny_model();
  model.side_files = open_hub_model(config, "").side_files;
  export_model(model, folder.path() / "out", {});
  CHECK(listing(folder.path() / "out") ==
        "additional_chat_templates config.json helpers.py layers.py model.safetensors modeling.py "
        "tokenizer_config.json vocab.txt words.py");
  CHECK(content_of(folder.path() / "out/additional_chat_templates/tools.jinja") ==
        "additional_chat_templates/tools.jinja");

  for (const char* name : {"../a.py", "/a.py", "additional_chat_templates/../../a.jinja"}) {
    model.side_files = {{name, ""}};
    CHECK_THAT(refusal_of([&] { export_model(model, folder.path() / "other", {}); }),
               ContainsSubstring("no file of a model"));
  }
}

TEST_CASE("a refused export leaves none of the folders that it made") {
  const TemporaryFolder folder;
  fs::create_directory(folder.path() / "mine");
  const ModelFiles model = tiny_model();
  dynamic_cast<PatternSource&>(*model.weights).scale = 1000;
  const auto refusal = [&](const fs::path& target) {
    return refusal_of([&] { export_model(model, target, {.dtype = DType::fp16}); });
  };
  for (const char* target : {"mine", "mine/a", "mine/a/b/c", "mine/a/b/"}) {
    CAPTURE(target);
    CHECK_THAT(refusal(folder.path() / target), ContainsSubstring("too large for fp16"));
    CHECK(listing(folder.path() / "mine").empty());
  }
  CHECK_THAT(refusal(""), ContainsSubstring("cannot write in"));
  CHECK_THAT(refusal(folder.write("file", "") / "a"), ContainsSubstring("cannot write in"));
}

TEST_CASE("an export loses nothing unless it is forced") {
  const TemporaryFolder folder;
  const auto refusal = [&](const ModelFiles& model, const ExportOptions& options) {
    return refusal_of([&] { export_model(model, folder.path(), options); });
  };
  ModelFiles first = tiny_model();
  first.side_files["vocab.txt"] = "old";
  folder.write("README.md", "mine");
  export_model(first, folder.path(), {.max_shard_bytes = 500});
  const std::string before = listing(folder.path());
  const std::string config = content_of(folder.path() / "config.json");

  CHECK_THAT(refusal(first, {.format = WeightFormat::torch}), ContainsSubstring("--force"));
  CHECK_THAT(refusal(tiny_model({"rope_theta=99"}), {.variant = "v"}),
             ContainsSubstring("different config.json"));
  CHECK_THAT(refusal(tiny_model({"vocab_size=12"}), {.variant = "v", .force = true}),
             ContainsSubstring("would not fit"));
  CHECK_THAT(refusal(first, {.variant = "../v"}), ContainsSubstring("cannot name a variant"));
  first.side_files["vocab.txt"] = "new";
  CHECK_THAT(refusal(first, {.variant = "v"}), ContainsSubstring("different vocab.txt"));
  {
    const hub::Staging other(folder.path());
    CHECK_THAT(refusal(tiny_model(), {.variant = "v"}), ContainsSubstring("another export"));
  }
  CHECK(listing(folder.path()) == before);

  SECTION("another variant leaves the config's dtype alone") {
    CHECK(refusal(tiny_model(), {.dtype = DType::fp16, .variant = "fp16"}).empty());
    CHECK(content_of(folder.path() / "config.json") == config);
  }
  SECTION("forced, it leaves nothing of the old model, nor of a killed export") {
    folder.write(".weft-export/model.safetensors", "half");
    CHECK(refusal(tiny_model({"vocab_size=12"}), {.format = WeightFormat::torch, .force = true})
              .empty());
    CHECK(listing(folder.path()) == "README.md config.json pytorch_model.bin");
  }
  SECTION("one that stops half way changes nothing, even if forced") {
    const auto format = GENERATE(WeightFormat::safetensors, WeightFormat::torch);
    dynamic_cast<PatternSource&>(*first.weights).scale = 1000;
    const ExportOptions options{.format = format, .dtype = DType::fp16, .force = true};
    CHECK_THAT(refusal(first, options), ContainsSubstring("too large for fp16"));
    CHECK(listing(folder.path()) == before);
    CHECK(content_of(folder.path() / "config.json") == config);
  }
}

}  // namespace
}  // namespace weft::testing
