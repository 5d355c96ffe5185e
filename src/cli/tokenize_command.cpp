#include <unistd.h>

#include <cstdio>

#include "base/clock.h"
#include "base/units.h"
#include "base/words.h"
#include "cli/commands.h"
#include "data/corpus_encoder.h"
#include "data/megatron_writer.h"
#include "io/output_path.h"
#include "io/text_file.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

constexpr int64_t max_threads = 1024;

/// Shows the progress of tokenising on standard error, as one redrawn line on a terminal or as
/// occasional lines in a log.
class ByteProgress {
 public:
  explicit ByteProgress(int64_t total_bytes) : total_(total_bytes) {}
  ~ByteProgress() { clear(); }

  /// Records that `bytes` more have been read, and that there are now `tokens` in all.
  void advance(int64_t bytes, int64_t tokens) {
    done_ += bytes;
    const double now = seconds();
    if (now - shown_at_ < (terminal_ ? 0.2 : 10)) return;
    shown_at_ = now;
    const double rate = static_cast<double>(done_) / now;
    std::string line = fmt::format("{} read, {} tokens, {}/s", format_bytes(done_),
                                   format_count(tokens), format_bytes(std::llround(rate)));
    // The size of a pipe is not known.
    if (done_ > 0 && done_ <= total_) {
      line = fmt::format("{:3}%  {}, {} left", 100 * done_ / total_, line,
                         format_duration(static_cast<double>(total_ - done_) / rate));
    }
    std::fputs((terminal_ ? clear_line + line : line + "\n").c_str(), stderr);
  }
  /// Erases the line if it is on a terminal.
  void clear() {
    if (terminal_ && std::exchange(shown_at_, 0) > 0) std::fputs(clear_line, stderr);
  }
  double seconds() const { return seconds_since(start_); }

 private:
  static constexpr const char* clear_line = "\r\033[K";

  int64_t total_;
  int64_t done_ = 0;
  bool terminal_ = isatty(STDERR_FILENO) != 0;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double shown_at_ = 0;
};

/// Sums the inputs' sizes. It opens them all, so that a misspelt name is refused before hours of
/// work.
int64_t total_bytes(const std::vector<std::string>& files) {
  int64_t bytes = 0;
  for (const std::string& file : files) {
    // Opening a pipe and closing it again would end its writer.
    if (std::error_code ignored; !fs::is_fifo(file, ignored))
      bytes += File(file, File::Mode::stream).size();
  }
  return bytes;
}

/// Returns whether `prefix` names a Megatron pair. The index must describe the .bin beside it,
/// because otherwise that file could be anything.
bool is_megatron_output(const std::string& prefix) {
  if (!has_mark(prefix + ".idx", megatron_magic, std::ssize(megatron_magic))) return false;
  try {
    if (name_is_taken(prefix + ".bin")) open_megatron(prefix);
    return true;
  } catch (const Error&) {
    return false;
  }
}

fs::path output_prefix(const Arguments& arguments) {
  const fs::path typed = *arguments.text("output");
  if (!typed.has_filename() || typed.filename() == "." || typed.filename() == "..") {
    refuse("--output is the start of two file names, as in {}.", (typed / "corpus").string());
  }
  std::string prefix = *arguments.path("output");
  const bool replaces_pair = is_megatron_output(prefix);
  for (const std::string& file : {prefix + ".bin", prefix + ".idx"}) {
    for (const std::string& input : arguments.operands) {
      if (std::error_code ignored; fs::equivalent(input, file, ignored)) {
        refuse("the output would replace the input {}. Choose another --output.", input);
      }
    }
    check_output_file(file, "--output", "one of a pair of Megatron token files", replaces_pair);
  }
  return prefix;
}

std::optional<int32_t> end_token(const Arguments& arguments, const Tokenizer& tokenizer) {
  if (!arguments.has("append-eos") && !arguments.has("eos")) return {};
  const auto token = tokenizer.end_token(arguments.text("eos").value_or(""));
  if (!token) {
    refuse(
        "neither tokenizer_config.json nor config.json of {} names an end token. Give one with "
        "--eos TOKEN.",
        *arguments.text("tokenizer"));
  }
  return token;
}

/// Returns the files of --part, which are consecutive.
std::vector<std::string> files_of_part(const Arguments& arguments) {
  const std::vector<std::string>& files = arguments.operands;
  const std::string text = arguments.text("part").value_or("0/1");
  const size_t slash = std::min(text.find('/'), text.size());
  const auto part = as_number<int64_t>(text.substr(0, slash));
  const auto parts = as_number<int64_t>(text.substr(std::min(slash + 1, text.size())));
  if (!part || !parts || *part < 0 || *part >= *parts) {
    refuse("--part is I/N with I from 0 to N - 1, such as 0/8, and not {}.", text);
  }
  if (*parts > std::ssize(files)) {
    refuse("--part divides whole files, and {} cannot make {} parts. Ask for fewer.",
           format_count(std::ssize(files), "file"), *parts);
  }
  return {files.begin() + *part * std::ssize(files) / *parts,
          files.begin() + (*part + 1) * std::ssize(files) / *parts};
}

RowParser text_parser(const Arguments& arguments) {
  if (!arguments.has("field")) return RowParser();
  const std::string entry = *arguments.text("field");
  const size_t equals = entry.find('=');
  if (equals == std::string::npos || folded(entry.substr(0, equals)) != "text") {
    refuse("--field is text=NAME, such as text=content. A token file holds only documents.");
  }
  return RowParser({check_field_entry(entry)});
}

void write_chunk(const EncodedChunk& chunk, MegatronWriter& writer) {
  const std::span<const int32_t> ids = chunk.values;
  size_t start = 0;
  for (size_t end : chunk.ends) {
    writer.append(ids.subspan(start, end - start));
    writer.end_document();
    start = end;
  }
  writer.append(ids.subspan(start));
}

void tokenize(const Arguments& arguments) {
  const int64_t threads = arguments.count("threads").value_or(0);
  if (threads > max_threads) refuse("--threads is at most {}.", max_threads);
  const fs::path prefix = output_prefix(arguments);
  const std::vector<std::string> files = files_of_part(arguments);
  ByteProgress progress(total_bytes(files));
  const Tokenizer tokenizer = Tokenizer::load(*arguments.text("tokenizer"));
  if (!tokenizer.note().empty()) print_note(tokenizer.note());
  const auto format = std::make_shared<const RowFormat>(
      RowFormat{.end_token = end_token(arguments, tokenizer), .parser = text_parser(arguments)});
  const TokenType type = format->token_type(tokenizer);

  const NewFolders folders(prefix.parent_path());
  MegatronWriter writer(prefix, type);
  CorpusEncoder encoder(tokenizer, narrow(threads));
  for (const std::string& file : files) {
    const FileKind named = text_kind(file).value_or(FileKind::text);
    encoder.add({arguments.has("jsonl") ? FileKind::json : named, file}, {}, format,
                [&](const EncodedChunk& chunk) {
                  if (arguments.has("field") && !chunk.ends.empty() && named != FileKind::text &&
                      chunk.counts.used_entries == 0) {
                    refuse("--field {}: the rows of {} have no such field.",
                           *arguments.text("field"), file);
                  }
                  write_chunk(chunk, writer);
                  progress.advance(chunk.stored_bytes, writer.tokens());
                });
  }
  encoder.finish();
  if (writer.documents() == 0) refuse("{} has no rows.", files[0]);
  writer.publish();

  progress.clear();
  fmt::print("{0}.bin and {0}.idx: {1}, {2} as {3}, in {4}\n", escaped(*arguments.text("output")),
             format_count(writer.documents(), "document"), format_count(writer.tokens(), "token"),
             type == TokenType::u16 ? "uint16" : "int32", format_duration(progress.seconds()));
}

}  // namespace

Command tokenize_command() {
  return {
      .name = "tokenize",
      .operands = {"FILE..."},
      .summary = "Turn text or rows into Megatron token files",
      .details =
          "A file named .jsonl, .ndjson, .json, .parquet, .arrow, .feather, .csv or .tsv has a "
          "document in each row's \"text\". Any other file is one document. Text, JSON and CSV may "
          "be packed with gzip or zstd.\n"
          "Ids are those of the tokenizers library's encode, with its BOS. PREFIX.bin and "
          "PREFIX.idx appear, or are replaced, only when they are whole.",
      .flags = {{"tokenizer", "T", "A folder with tokenizer.json, that file, or bytes", {}, true},
                {"output", "PREFIX", "Write PREFIX.bin and PREFIX.idx", {}, true},
                {"append-eos", "", "End each document with the tokenizer's end token"},
                {"eos", "TOKEN", "End each document with this token, given as text or id"},
                {"jsonl", "", "Read every FILE as JSON Lines, whatever its name"},
                {"field", "text=NAME", "Take each row's document from this field"},
                {"part", "I/N", "Take the Ith of N shares of the files, counted from 0"},
                {"threads", "N", "Threads to use (default: all available cores)"}},
      .run = tokenize,
  };
}

}  // namespace weft
