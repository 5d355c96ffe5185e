// Tests of reading text and JSON, and of decoding. tests/python/test_tokenizer.py tests encoding.
#include <zlib.h>
#include <zstd.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "data/row.h"
#include "io/json_file.h"
#include "tests/data/support.h"
#include "tokenizer/tokenizer.h"

namespace weft::testing {
namespace {

using namespace std::string_literals;

std::string utf16(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (char16_t unit : text) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

std::string zstd(const std::string& text) {
  std::string packed(ZSTD_compressBound(text.size()), '\0');
  packed.resize(ZSTD_compress(packed.data(), packed.size(), text.data(), text.size(), 1));
  return packed;
}

std::string gzip(const std::string& text) {
  const TemporaryFolder folder;
  const auto path = folder.path() / "packed";
  gzFile file = gzopen(path.c_str(), "wb");
  gzwrite(file, text.data(), text.size());
  gzclose(file);
  std::string packed(std::filesystem::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(packed.data(), std::ssize(packed));
  return packed;
}

std::string read_by_blocks(const std::filesystem::path& file) {
  TextReader reader(file);
  std::string text;
  while (reader.read(text)) {
  }
  return text;
}

std::string text_of_row(const std::string& line) {
  return RowParser().parse(line, {"f", 7}).text(FieldRole::text);
}

TEST_CASE("text reads the same however it was saved") {
  // With many lines of an odd size, some character and some CRLF span two of the reader's blocks.
  std::string clean;
  std::string windows;
  std::u16string wide;
  for (int line = 0; line < 150000; ++line) {
    clean += "ab é😀\n";
    windows += "ab é😀\r\n";
    wide += u"ab é😀\n";
  }
  std::string old_mac = clean;
  std::replace(old_mac.begin(), old_mac.end(), '\n', '\r');
  const std::string head = clean.substr(0, 1005);
  const std::string tail = clean.substr(1005);
  const std::map<std::string, std::string> variants = {
      {"BOM and CRLF", "\xEF\xBB\xBF" + windows},
      {"CR", old_mac},
      {"UTF-16", "\xFF\xFE" + utf16(wide, false)},
      {"UTF-16 big-endian", "\xFE\xFF" + utf16(wide, true)},
      {"two gzip members", gzip(head) + gzip(tail)},
      {"two zstd frames", zstd(head) + zstd(tail)},
      {"UTF-16 in gzip", gzip("\xFE\xFF" + utf16(wide, true))}};
  const TemporaryFolder folder;
  for (const auto& [name, bytes] : variants) {
    INFO(name);
    const auto file = folder.write("file", bytes);
    CHECK((read_text_file(file) == clean));
    CHECK((read_by_blocks(file) == clean));
  }
}

TEST_CASE("text that cannot be read is refused with its file, line and cause") {
  const TemporaryFolder folder;
  const auto reading = [&](const std::string& bytes) {
    return refusal_of([&] { read_text_file(folder.write("f.txt", bytes), 1000); });
  };
  const std::string text(900, 'x');
  CHECK_THAT(reading("one\ncaf\xE9\n"), ContainsSubstring("f.txt:2: byte 0xE9 is not UTF-8"));
  CHECK_THAT(reading("\xFF\xFE" + utf16(u"a\nb", false) + "c"), ContainsSubstring("f.txt:2: half"));
  CHECK_THAT(reading("binary\0data"s), ContainsSubstring("not text"));
  CHECK_THAT(reading(utf16(u"a\nb", false)), ContainsSubstring("without a byte-order mark"));
  CHECK_THAT(reading("\xFF\xFE" + utf16(u"a\n\n\xDC00z", false)),
             ContainsSubstring("f.txt:3: half"));
  std::string wrong_checksum = gzip(text);
  wrong_checksum[wrong_checksum.size() - 8] ^= 1;
  CHECK_THAT(reading(wrong_checksum), ContainsSubstring("damaged"));
  CHECK_THAT(reading(gzip(text).substr(0, 20)), ContainsSubstring("cut off"));
  CHECK_THAT(reading(zstd(text).substr(0, 12)), ContainsSubstring("cut off"));
  CHECK_THAT(reading(gzip(text) + "garbage"), ContainsSubstring("damaged"));
  CHECK_THAT(reading(zstd(text + text)), ContainsSubstring("larger than"));
  CHECK_THAT(refusal_of([&] { read_text_file(folder.path()); }), ContainsSubstring("is a folder"));
}

TEST_CASE("JSON may be typed loosely, but never ambiguously") {
  const auto value = parse_json(R"({ // size
    "a": 10000, "path": "caf\udce9", "tenth": 0.1, "long": 1000000000000000019884624838656,
    "b": [true, null, 1e4,], /* "c": 1, */
    "text": "# // /* \" ,] NaN", "a": 10000, "far": -Infinity,
  })",
                                "f");
  CHECK(value.at("a") == 10000);
  CHECK(value.at("b") == nlohmann::json::parse("[true, null, 10000]"));
  CHECK(value.at("text") == "# // /* \" ,] NaN");
  CHECK(value.at("far").get<double>() == -INFINITY);
  CHECK(value.at("tenth").get<double>() == 0.1);
  CHECK(value.at("long").get<double>() == 1e30);
  CHECK(value.at("path").get<std::string>().starts_with("caf\uFFFD"));
  CHECK(value.size() == 7);

  const auto parsing = [](const std::string& text) {
    return refusal_of([&] { parse_json(text, "f"); });
  };
  CHECK_THAT(parsing("{\n/*\n*/ \"a\": 1\n\"b\": 2}"), ContainsSubstring("f:4: not valid JSON"));
  CHECK_THAT(parsing("{\"a\": 1,\n\"a\": 2\n}"), ContainsSubstring("f:2: \"a\" is given twice"));
  CHECK_THAT(parsing(std::string(100000, '[')), ContainsSubstring("nested more than 64"));
  CHECK_THAT(parsing("{}\0{}"s), ContainsSubstring("zero byte"));
  for (const std::string word : {"10_000", "True", "None", "1 # one", "1e999"}) {
    CHECK_THAT(parsing("{\n\"a\": " + word + "}"), ContainsSubstring("f:2: "));
  }
  CHECK_THAT(parsing("{} {}"), ContainsSubstring("f:1"));
  CHECK_THAT(parsing(" // nothing"), ContainsSubstring("empty"));
}

TEST_CASE("a field that weft does not use cannot stop a row") {
  const std::string deep = std::string(1000, '[') + std::string(1000, ']');
  for (const std::string& value : {R"("cut \ud83d")"s, R"("\udce9")"s, R"({"a": ["\ud83d"]})"s,
                                   "NaN"s, "-Infinity"s, "1e999"s, std::string(40, '9'), deep}) {
    for (const char* key : {"meta", "prompt", "label", "\\ud83d"}) {
      const std::string line = fmt::format(R"({{"{0}": {1}, "text": "é", "z": {1}}})", key, value);
      CHECK(text_of_row(line) == "é");
    }
  }
  CHECK(text_of_row(R"({"id": 1, "id": 2, "Text": "b", "te\u0078t": "a"})") == "a");

  for (const char* line :
       {R"({"text": "\ud83d"})", R"({"text": "\udce9"})", R"({"text": True})", R"({"text": "a",})",
        R"({"text": "a", "text": "b"})", R"({"text": "a", "b": {"c": 1})", R"({"text": "a"}})",
        R"({"text": "a" "b": 1})", R"({"text": "a"} // b)", R"({"text": "a", "b": })", "# note"}) {
    CHECK_THAT(refusal_of([&] { text_of_row(line); }), ContainsSubstring("f:7: "));
  }
}

TEST_CASE("decoding restores the text, and a stream of it never splits a character") {
  const Tokenizer llama(tiny_llama());
  const Ids ids = llama.encode_prompt("ab é b");
  CHECK(ids == Ids{1, 4, 7, 3, 5, 8, 9});
  CHECK(llama.decode(std::span(ids).subspan(1)) == "ab é b");

  TextStream stream(llama, Ids{1, 4});
  std::vector<std::string> pieces;
  for (int32_t id : {9, 5, 8, 1000, 9, 5}) pieces.push_back(stream.push(id));
  CHECK(pieces == std::vector<std::string>{" b", "", "é", "", " b", ""});
  CHECK(stream.finish() == "\uFFFD");

  const Tokenizer bert(tiny_bert());
  CHECK(bert.decode(bert.encode_prompt("AB  c.")) == "[CLS] ab c.");
}

TEST_CASE("a prompt starts with one BOS, and has nothing that would end it") {
  const Tokenizer llama(tiny_llama());
  CHECK(llama.encode_prompt("ab") == Ids{1, 4, 7});
  CHECK(llama.encode_prompt("<s>ab") == Ids{1, 4, 7});
  CHECK(Tokenizer(tiny_bert()).encode_prompt("a") == Ids{2, 5});
}

TEST_CASE("the bytes tokenizer takes anything, also after a trip through a checkpoint") {
  const Tokenizer bytes(read_tokenizer_files("bytes"));
  CHECK(bytes.size() == 256);
  CHECK(bytes.encode_prompt("a \xFF") == Ids{97, 32, 255});
  CHECK(bytes.decode(Ids{32, 0xC3, 0xA9, 0xE2, 0x82, 0xFF}) == " é\uFFFD\uFFFD");
  CHECK(bytes.end_token() == 0);
  CHECK(bytes.end_token("\n") == 10);
  CHECK(bytes.end_token("256") == 256);
}

}  // namespace
}  // namespace weft::testing
