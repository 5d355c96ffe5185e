// What the samples of each kind of file hold.
#include <sys/fsuid.h>

#include "data/source_paths.h"
#include "io/text_file.h"
#include "tests/data/corpus.h"

namespace weft::testing {
namespace {

namespace fs = std::filesystem;

template <class T>
std::string raw(const std::vector<T>& values) {
  return std::string(bytes_of(values.data(), values.size()));
}

std::string megatron_index(char type, const Ids& lengths, const std::vector<int64_t>& offsets,
                           const std::vector<int64_t>& documents) {
  return std::string("MMIDIDX\0\0", 9) + raw<int64_t>({1}) + type +
         raw<int64_t>({std::ssize(lengths), std::ssize(documents)}) + raw(lengths) + raw(offsets) +
         raw(documents);
}

std::string llm_c_header(int32_t magic, int32_t version, int32_t count) {
  Ids header = {magic, version, count};
  header.resize(256);
  return raw(header);
}

TEST_CASE_METHOD(Corpus, "every kind of token file gives the same samples, and the tail is kept") {
  const std::vector<uint16_t> small = {9, 8, 7, 65000, 5, 4, 3};
  const Ids ids(small.begin(), small.end());
  folder.write("wide.bin", raw(std::vector<int64_t>(ids.begin(), ids.end())));
  folder.write("wide.idx", megatron_index(5, {2, 0, 5}, {0, 16, 16}, {0, 3}));
  megatron("part-[1]", {9, 8, 7});
  megatron("part-[2]", {65000, 5, 4, 3}, TokenType::u16);
  for (const std::string& entry :
       {megatron("u16", ids, TokenType::u16), megatron("i32", ids) + ".bin", path("wide.idx"),
        path("part-*"), path("part-???"),
        folder.write("[g]pt2/a.bin", llm_c_header(20240520, 1, 7) + raw(small)).string(),
        path("[g]pt2/*.bin"),
        folder.write("llama3.bin", llm_c_header(20240801, 7, 7) + raw(ids)).string()}) {
    INFO(entry);
    const Batch batch = read_all({entry});
    CHECK(batch.tokens == Ids{9, 8, 7, 65000, 5, 4, -1, -1});
    CHECK(batch.labels == Ids{8, 7, 65000, 5, 4, 3, -1, -1});
    CHECK(batch.lengths == Ids{4, 2});
  }
  options.valid = {path("u16"), path("part-[1]")};
  const Batch past_the_end = ValidationSet(options).read(1, 3);
  CHECK(past_the_end.lengths == Ids{2, 2});
  CHECK(past_the_end.labelled() == 4);
  CHECK_FALSE(fs::exists(options.cache_folder));
}

TEST_CASE_METHOD(Corpus, "a document too long for one sequence becomes several") {
  MegatronWriter writer(path("a"), TokenType::u16, 3);
  for (int32_t size : {7, 3}) {
    writer.append(counting(0, size));
    writer.end_document();
  }
  writer.publish();
  CHECK(read_file_bytes(path("a.idx"), 999) ==
        megatron_index(8, {3, 3, 1, 3}, {0, 6, 12, 14}, {0, 3, 4}));
}

TEST_CASE_METHOD(Corpus, "positions past 2 and 4 GiB and past 2^32 tokens hold the right ids") {
  constexpr int32_t gibi = 1 << 30;
  const int64_t bytes = int64_t{2} * gibi;
  folder.write("big.idx", megatron_index(8, Ids(5, gibi),
                                         {0, bytes, 2 * bytes, 3 * bytes, 4 * bytes}, {0, 5}));
  std::ofstream file(path("big.bin"), std::ios::binary);
  for (uint16_t part : {1, 2, 4}) file.seekp(part * bytes + 8) << raw<uint16_t>({part, 7, 8, 9, 6});
  file.close();
  fs::resize_file(path("big.bin"), 5 * bytes);

  options.train = options.valid = {path("big")};
  options.shuffle = true;
  prepare_data(options);
  for (int32_t part : {1, 2, 4}) {
    const Batch batch = ValidationSet(options).read(int64_t{part} * gibi / 4 + 1, 1);
    CHECK(batch.tokens == Ids{part, 7, 8, 9});
    CHECK(batch.labels == Ids{7, 8, 9, 6});
  }
  TrainingStream stream(options, {2});
  CHECK(stream.samples_per_epoch() == int64_t{5} * gibi / 4 - 1);
  CHECK(stream.next().labelled() == 8);
}

TEST_CASE_METHOD(Corpus, "bad token files are refused by name") {
  options.vocabulary = 50;
  options.train = {megatron("a", {1, 2, 3, 4, 5, 6, 50, 8, 9})};
  const auto names_the_token = ContainsSubstring("a.bin, position 6: token id 50 is outside");
  CHECK_THAT(refusal_of([&] { prepare_data(options); }), names_the_token);
  TrainingStream unchecked(options, {1});
  unchecked.next();
  CHECK_THAT(refusal_of([&] { unchecked.next(); }), names_the_token);
  options.train = {megatron("short", {1, 2, 3, 4})};
  CHECK_THAT(refusal_of([&] { prepare_data(options); }), ContainsSubstring("data.sequence-length"));
  options.train = {};

  CHECK_THAT(refusal_to_read(megatron("minus", {1, -1})), ContainsSubstring("token id -1"));
  CHECK_THAT(refusal_to_read(megatron("empty", {})), ContainsSubstring("is empty"));
  CHECK_THAT(refusal_to_read(path("none*")), ContainsSubstring("no file matches"));
  CHECK_THAT(refusal_to_read(folder.write("a.xls", "1,2")), ContainsSubstring("a.xls is not"));
  fs::resize_file(path("a.bin"), 20);
  CHECK_THAT(refusal_to_read(path("a")), ContainsSubstring("a.bin is cut off"));
  for (int size : {50, 20, 3}) {
    fs::resize_file(path("a.idx"), size);
    CHECK_THAT(refusal_to_read(path("a")), ContainsSubstring("a.idx is cut off"));
  }
  folder.write("a.idx", megatron_index(4, {2, 3}, {12, 0}, {0, 2}));
  CHECK_THAT(refusal_to_read(path("a")), ContainsSubstring("a.idx is damaged"));
  fs::remove(path("a.idx"));
  CHECK_THAT(refusal_to_read(path("a")), ContainsSubstring("no Megatron index a.idx"));
  CHECK_THAT(refusal_to_read(folder.write("c.bin", llm_c_header(20240520, 1, 9) + "ab")),
             ContainsSubstring("c.bin is cut off"));
}

TEST_CASE_METHOD(Corpus, "a bare token file of the wrong type is refused") {
  options.bare_token_bytes = 2;
  CHECK_THAT(refusal_to_read(folder.write("a.bin", raw(counting(70000, 99)))),
             ContainsSubstring("Set data.token-type to uint32"));
  CHECK_THAT(refusal_to_read(folder.write("b.bin", "odd")), ContainsSubstring("no whole number"));
  options.bare_token_bytes = 4;
  CHECK(read_all({path("a.bin")}).tokens[1] == 70001);
  CHECK_THAT(refusal_to_read(folder.write("c.bin", raw<uint16_t>({5, 6, 7, 8}))),
             ContainsSubstring("data.token-type"));
}

/// Text files on three levels, a hidden one, and a link that leads in a circle.
struct Tree : Corpus {
  Tree() {
    for (const char* name : {"t/a.txt", "t/x/b.txt", "t/x/y/c.txt", "t/.git/d.txt"}) {
      folder.write(name, "text");
    }
    fs::create_directory_symlink("..", path("t/x/up"));
  }

  /// The first letters of the files that an entry of data.train trains on.
  std::string letters(const std::string& entry) {
    options.train = {path(entry)};
    const std::vector<SourcePaths> sources = training_sources(options);
    std::string found;
    for (const SourceFile& file : sources[0].files) found += file.path.filename().string()[0];
    return found;
  }

  std::string refusal(const std::string& entry) {
    return refusal_of([&] { letters(entry); });
  }
};

TEST_CASE_METHOD(Tree, "** and folders recurse") {
  for (const char* entry : {"t", "t/*", "t/**", "t/**/*.txt", "t/**.txt", "t/{a.txt,x/{b*,y}}"}) {
    INFO(entry);
    CHECK(letters(entry) == "abc");
  }
  CHECK(letters("t/*.txt") == "a");
  CHECK(letters("t/**/y/*") == "c");

  options.run_dir = path("t/run");
  options.cache_folder = path("t/run/cache");
  for (const char* name :
       {"metrics.jsonl", "metrics-dropped.jsonl", "deck.ini", "cache/a.tokens",
        "reference-scores.bin", "checkpoints/step-00000001/reference-scores.bin"}) {
    folder.write(std::string("t/run/") + name, "the run's own");
  }
  CHECK(letters("t") == "abc");

  megatron("t/x", counting(0, 9));
  CHECK(letters("t/x") == "x");
  CHECK(letters("t") == "axbc");
}

TEST_CASE_METHOD(Tree, "a part of a source that yields nothing is refused") {
  CHECK_THAT(refusal("t/{a,z}.txt"), ContainsSubstring("no file matches " + path("t/z.txt")));
  folder.write("t/x/notes.md", "text");
  CHECK_THAT(refusal("t"), ContainsSubstring("notes.md is not"));
  fs::create_directory(path("t/x/y/none"));
  CHECK_THAT(refusal("t/x/y"), ContainsSubstring("none is empty"));
  fs::create_directory_symlink("unmounted", path("t/x/far"));
  CHECK_THAT(refusal("t/x/**/*.txt"), ContainsSubstring("cannot read " + path("t/x/far")));
  options.train = {};
  megatron("part-1", counting(0, 9));
  megatron("part-2", {});
  CHECK_THAT(refusal_to_read(path("part-*")), ContainsSubstring("part-2.bin is empty"));
}

TEST_CASE_METHOD(Corpus, "a text file without text is refused, alone or among many") {
  using namespace std::string_literals;
  options.model_tokenizer = tiny_llama();
  const int files = GENERATE(2, 300);
  for (int number = 0; number < files; ++number)
    folder.write(fmt::format("t/{:03}.txt", number), "ab");
  const std::string empty_gzip = "\x1F\x8B\x08\0\0\0\0\0\0\x03\x03"s + std::string(9, '\0');
  for (const std::string& bytes : {""s, "\xEF\xBB\xBF"s, "\xFF\xFE"s, empty_gzip}) {
    folder.write("t/001.txt", bytes);
    CHECK_THAT(refusal_to_read(path("t")), ContainsSubstring("001.txt is empty"));
  }
}

TEST_CASE_METHOD(Corpus, "the log counts a stream's tail if it is a notable part of the source") {
  options.train = {megatron("short", counting(0, 8)), megatron("long", counting(0, 800))};
  const std::vector<std::string> notes = TrainingStream(options, {}).notes();
  REQUIRE(notes.size() == 1);
  CHECK_THAT(notes[0], ContainsSubstring("short: its last 3 tokens fill no sample"));
}

TEST_CASE_METHOD(Tree, "a folder that cannot be listed is refused") {
  fs::permissions(folder.path(), fs::perms::all);
  fs::permissions(path("t/x/y"), fs::perms::none);
  // The superuser can list any folder, so this thread takes another user's rights for a moment.
  const int user = setfsuid(65534);
  const std::string message = refusal("t/**/*.txt");
  setfsuid(user);
  fs::permissions(path("t/x/y"), fs::perms::owner_all);
  CHECK_THAT(message, ContainsSubstring("cannot read " + path("t/x/y")));
}

TEST_CASE_METHOD(Tree, "validation files are left out of a training glob, unless both are meant") {
  fs::create_symlink("t/x/y/c.txt", path("valid.txt"));
  options.valid = {path("valid.txt")};
  CHECK(letters("t/**/*.txt") == "ab");
  CHECK(letters("t") == "ab");
  CHECK(letters("t/x/y/c.txt") == "c");
  CHECK_THAT(refusal("t/x/y/*"), ContainsSubstring("none is left to train on"));
  options.valid = {path("t/**/*.txt")};
  CHECK(letters("t/**/*.txt") == "abc");
}

TEST_CASE_METHOD(Corpus, "an entry's path is anchored, and its weight kept") {
  folder.write("2024 talks.txt", "text");
  CHECK(anchor_source("0.7  \"my web/*\"", folder.path()) == "0.7 " + path("my web/*"));
  CHECK(anchor_source("x/../2024", folder.path()) == path("2024"));
  CHECK(anchor_source("2024 talks.txt", folder.path()) == path("2024 talks.txt"));
  CHECK(anchor_source("3 /web", folder.path()) == "3 /web");
}

TEST_CASE_METHOD(Corpus, "documents are packed with the end token between them") {
  options.model_tokenizer = tiny_llama();
  options.sequence_length = 9;
  folder.write("1.jsonl", "{\"text\": \"a\", \"id\": 3}\r\n\r\n {\"Text\": \"b\"}");
  folder.write("2.txt", "ab");
  const Batch batch = read_all({path("[12].*")});
  CHECK(batch.tokens == Ids{1, 4, 2, 1, 9, 2, 1, 4, -1});
  CHECK(batch.labels == Ids{4, 2, 1, 9, 2, 1, 4, 7, -1});
  options.eos = "<unk>";
  CHECK(read_all({path("1.jsonl")}).tokens[2] == 0);

  options.eos = "";
  options.model_tokenizer.erase("tokenizer_config.json");
  CHECK(read_all({path("2.txt")}).labelled() == 2);
  CHECK_THAT(refusal_to_read(path("1.jsonl")), ContainsSubstring("Set data.eos"));
  options.model_tokenizer = {};
  CHECK_THAT(refusal_to_read(path("2.txt")), ContainsSubstring("Set data.tokenizer"));
}

TEST_CASE_METHOD(Corpus, "the model's end token stands in where text needs one") {
  options.model_tokenizer = tiny_llama();
  options.model_tokenizer.erase("tokenizer_config.json");
  options.sequence_length = 2;
  folder.write("1.txt", "ab");
  folder.write("2.txt", "b");
  const std::string rows = folder.write("a.jsonl", R"({"prompt": "a", "completion": ""})");
  for (const int32_t end : {2, 0}) {
    options.model_end_token = end;
    CHECK(read_all({rows}).labels == Ids{-1, end});
    CHECK(read_all({path("?.txt")}).labels == Ids{4, 7, end, 1, 9, -1});
  }
}

TEST_CASE_METHOD(Corpus, "text is tokenised once, and again when it or the tokenizer changes") {
  options.tokenizer = "bytes";
  options.train = {folder.write("data/a.txt", "first text")};
  const auto files_tokenised = [&] {
    int count = 0;
    prepare_data(options, {.log = [&](const std::string&) { ++count; }});
    return count;
  };
  CHECK(files_tokenised() == 1);
  options.sequence_length = 2;
  CHECK(files_tokenised() == 0);
  const auto fingerprint = [&] { return TrainingStream(options, {}).sources()[0].fingerprint; };
  const std::string first = fingerprint();
  fs::resize_file(fs::directory_iterator(options.cache_folder)->path(), 80);
  CHECK(files_tokenised() == 1);
  CHECK(fingerprint() == first);

  folder.write("data/a.txt", "first test");
  CHECK(files_tokenised() == 1);
  CHECK(fingerprint() != first);
  options.tokenizer = "";
  options.model_tokenizer = tiny_llama();
  CHECK(files_tokenised() == 1);
  CHECK(std::distance(fs::directory_iterator(path("data")), {}) == 1);
}

TEST_CASE_METHOD(Corpus, "many small text files share few cache files, and read as one stream") {
  options.tokenizer = "bytes";
  std::string joined;
  for (int number = 1000; number < 1700; ++number) {
    const std::string text = std::to_string(number);
    const bool as_row = number % 100 == 3;
    folder.write("data/" + text + (as_row ? ".jsonl" : ".txt"),
                 as_row ? R"({"text": ")" + text + "\"}" : text);
    joined += text + '\0';
  }
  options.sequence_length = std::ssize(joined) - 2;
  CHECK((read_all({path("data/*")}).labels == Ids(joined.begin() + 1, joined.end() - 1)));
  CHECK(std::distance(fs::directory_iterator(options.cache_folder), {}) < 140);

  folder.write("data/1001.txt", "x001");
  CHECK(read_all({path("data/*")}).tokens[5] == 'x');
  folder.write("data/1004.txt", "\xFF");
  options.vocabulary = 128;
  CHECK_THAT(refusal_to_read(path("data/*")), ContainsSubstring("1004.txt"));
}

TEST_CASE_METHOD(Corpus, "tokenising stops inside a file, and keeps only whole cache files") {
  options.tokenizer = "bytes";
  options.train = {folder.write("a.txt", "short text"),
                   folder.write("b.txt", std::string(3 << 20, 'b'))};
  int started = 0;
  const auto log = [&](const std::string&) { ++started; };
  const auto is_whole = [](const fs::path& file) { return file.extension() == ".tokens"; };
  const auto stop = [&] {
    return fs::exists(options.cache_folder) &&
           std::ranges::any_of(fs::directory_iterator(options.cache_folder), is_whole);
  };
  CHECK_THROWS_WITH(prepare_data(options, {.log = log, .should_stop = stop}),
                    ContainsSubstring("stopped"));
  CHECK(std::distance(fs::directory_iterator(options.cache_folder), {}) == 1);
  prepare_data(options, {.log = log});
  CHECK(started == 3);
}

TEST_CASE_METHOD(Corpus, "refused text leaves nothing behind") {
  options.tokenizer = "bytes";
  options.vocabulary = 128;
  options.train = {folder.write("fine.txt", "plain text")};
  const auto rows = [&](const std::string& second) {
    return refusal_to_read(folder.write("a.jsonl", "{\"text\": \"a\"}\n\n" + second));
  };
  CHECK_THAT(rows(R"({"messages": []})"), ContainsSubstring("a.jsonl:3: expected a \"text\""));
  CHECK_THAT(rows(R"({"body": "a"})"), ContainsSubstring("This one has \"body\""));
  CHECK_THAT(rows(R"({"text": 7})"), ContainsSubstring("a.jsonl:3: \"text\" holds a JSON number"));
  CHECK_THAT(rows(R"({"text": "a"}{"text": "b"})"), ContainsSubstring("a.jsonl:3: not valid"));
  CHECK_THAT(rows(R"({"prompt": "a", "completion": "b"})"), ContainsSubstring("a.jsonl:3"));
  CHECK_THAT(rows(R"({"text": "é"})"), ContainsSubstring("a.jsonl, position 2: token id 195"));
  CHECK_THAT(refusal_to_read(folder.write("a.jsonl", "\n")), ContainsSubstring("has no rows"));
  folder.write("t/1.txt", "text");
  folder.write("t/2.txt", "\uFEFF");
  CHECK_THAT(refusal_to_read(path("t")), ContainsSubstring("2.txt is empty"));
  CHECK_FALSE(fs::exists(path("run")));
}

TEST_CASE_METHOD(Corpus, "only a completion and its end token are scored") {
  options.model_tokenizer = tiny_llama();
  options.sequence_length = 5;
  // The first prompt's space would merge with "b" into token 9; the second spells out its BOS.
  const Batch batch = read_all({folder.write("a.jsonl", R"({"prompt": "a ", "completion": "b"}
    {"prompt": "<s>a", "completion": ""}
    {"prompt": "a", "completion": "bbbbbbb"}
    {"prompt": "aaaaa", "completion": "b"})")});
  CHECK(batch.tokens == Ids{1, 4, 3, 7, -1, 1, 4, -1, -1, -1, 1, 4, 7, 7, 7, 1, 4, 6, 6, 6});
  CHECK(batch.labels == Ids{-1, -1, 7, 2, -1, -1, 2,  -1, -1, -1,  //
                            -1, 7,  7, 7, 7,  -1, -1, -1, -1, -1});
  CHECK(batch.lengths == Ids{4, 2, 5, 5});
  const auto notes = ValidationSet(options).notes();
  REQUIRE(notes.size() == 2);
  CHECK_THAT(notes[0], ContainsSubstring("2 of 4 rows truncated"));
  CHECK_THAT(notes[1], ContainsSubstring("no token is scored in 1 row"));
  options.sequence_length = 20;
  CHECK(read_all({path("a.jsonl")}).lengths == Ids{4, 2, 9, 7});
}

TEST_CASE_METHOD(Corpus, "a completion gains no space, unless it starts the sample") {
  options.model_tokenizer = tiny_llama();
  options.sequence_length = 3;
  const Batch batch = read_all({folder.write("a.jsonl", R"({"prompt": "a", "completion": " b"}
    {"prompt": "a", "completion": "b"}
    {"prompt": "", "completion": "b"})")});
  CHECK(batch.labels == Ids{-1, 9, 2, -1, 7, 2, 9, 2, -1});
}

TEST_CASE_METHOD(Corpus, "a start or end token stands once, whoever supplied it") {
  options.model_tokenizer = tiny_llama();
  options.sequence_length = 99;
  const auto labels = [&](const std::string& name, const std::string& content) {
    const Batch batch = read_all({folder.write(name, content)});
    return Ids(batch.labels.begin(), batch.labels.begin() + batch.lengths[0]);
  };
  CHECK(labels("a.jsonl", R"({"prompt": "<s>a", "completion": "b</s>"})") == Ids{-1, 7, 2});
  CHECK(labels("a.jsonl", R"({"prompt": "a", "completion": "b</s> "})") == Ids{-1, 7, 2, 3, 3});
  CHECK(labels("a.jsonl", R"({"prompt": "a", "completion": "</s>b"})") == Ids{-1, 2, 9, 2});
  const std::string rows = R"({"text": "<s>a</s>"}
    {"text": ""}
    {"text": "b</s>"})";
  CHECK(labels("a.jsonl", rows) == Ids{4, 2, 1, 2, 1, 9, 2});
  CHECK(labels("a.txt", "<s>a</s>") == Ids{4, 2});

  options.model_tokenizer = tiny_bert();
  options.eos = "[SEP]";
  CHECK(labels("a.jsonl", "{\"text\": \"[CLS] a [SEP]\"}\n{\"text\": \"b\"}") ==
        Ids{5, 3, 2, 6, 3});
  options.task = ModelTask::classify;
  options.class_names = {"no", "yes"};
  options.sequence_length = 6;
  folder.write("a.jsonl", R"({"text": "[CLS] a [SEP]", "text_pair": "b [SEP]", "label": 0})");
  CHECK(read_all({path("a.jsonl")}).tokens == Ids{2, 5, 3, 6, 3, -1});
}

TEST_CASE_METHOD(Corpus, "a boolean label goes by the classes' names") {
  options.model_tokenizer = tiny_bert();
  options.task = ModelTask::classify;
  const std::string rows = folder.write("a.jsonl", R"({"text": "a", "label": true}
    {"text": "a", "text_pair": NaN, "label": false})");
  const auto classes = [&](const char* first, const char* second) {
    options.class_names = {first, second};
    return read_all({rows}).classes;
  };
  CHECK(classes("true", "false") == Ids{0, 1});
  CHECK(classes("False", "True") == Ids{1, 0});
  CHECK(classes("yes", "no") == Ids{0, 1});
  CHECK(classes("LABEL_0", "LABEL_1") == Ids{1, 0});
  CHECK_THAT(refusal_of([&] { classes("other", "false"); }),
             ContainsSubstring("a.jsonl:1: the label true is none"));
}

TEST_CASE_METHOD(Corpus, "a completion that is labelled as bad is refused") {
  options.model_tokenizer = tiny_llama();
  const auto row = [&](const std::string& label) {
    return folder.write("a.jsonl", R"({"prompt": "a", "completion": "b", "label": )" + label + "}");
  };
  for (const char* label : {"false", "0", "0.0", "\"False\""}) {
    CHECK_THAT(refusal_to_read(row(label)), ContainsSubstring("marks a bad completion"));
  }
  for (const char* label : {"true", "\"sports\""}) CHECK(read_all({row(label)}).labelled() == 2);
}

TEST_CASE_METHOD(Corpus, "labelled rows have token types and a class, and keep their specials") {
  options.model_tokenizer = tiny_bert();
  options.task = ModelTask::classify;
  options.class_names = {"no", "yes"};
  options.sequence_length = 6;
  const Batch batch = read_all({folder.write("a.jsonl", R"({"text": "a b", "label": 1}
    {"text": "a", "text_pair": "c", "label": "No"}
    {"text": "a b c d", "text_pair": "d c", "label": 1.0})")});
  CHECK(batch.tokens == Ids{2, 5, 6, 3, -1, -1, 2, 5, 3, 7, 3, -1, 2, 5, 6, 3, 8, 3});
  CHECK(batch.token_types == Ids{0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 1, 1});
  CHECK(batch.classes == Ids{1, 0, 1});
  CHECK(ValidationSet(options).read(2, 2).labelled() == 1);

  options.model_tokenizer["tokenizer_config.json"] = R"({"truncation_side": "left"})";
  CHECK(read_all({path("a.jsonl")}).tokens ==
        Ids{2, 5, 6, 3, -1, -1, 2, 5, 3, 7, 3, -1, 2, 7, 8, 3, 7, 3});

  for (const char* label : {"2", "-1", "0.5", "\"maybe\"", "null", "[1]"}) {
    const std::string row = fmt::format(R"({{"text": "a", "label": {}}})", label);
    CHECK_THAT(refusal_to_read(folder.write("b.jsonl", row)), ContainsSubstring("b.jsonl:1"));
  }
  CHECK_THAT(refusal_to_read(megatron("a", {5, 6})), ContainsSubstring("has no labels"));

  options.model_tokenizer = tiny_llama();
  folder.write("b.jsonl", R"({"text": "a", "text_pair": "b", "label": 0})");
  CHECK(read_all({path("b.jsonl")}).tokens == Ids{1, 4, 9, -1, -1, -1});
}

}  // namespace
}  // namespace weft::testing
