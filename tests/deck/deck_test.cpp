#include "deck/deck.h"

#include "cli/command.h"
#include "cli/commands.h"
#include "deck/keys.h"
#include "deck/values.h"
#include "tests/support/catch.h"
#include "tests/support/refusal.h"
#include "tests/support/temporary_folder.h"

namespace weft {
namespace {

namespace fs = std::filesystem;
using testing::refusal_of;
using Words = std::vector<std::string>;

Command example_command() {
  return {.name = "example",
          .operands = {"DECK"},
          .flags = {{"layers", "N", "."}, {"format", "F", ".", {"one", "two"}}, {"force", "", "."}},
          .takes_overrides = true};
}

struct Decks {
  testing::TemporaryFolder folder;

  Settings read(const std::string& text, Words overrides = {}) const {
    overrides.push_back(folder.write("small.ini", text));
    const Arguments arguments = parse_arguments(example_command(), overrides);
    return read_deck(arguments.operands[0], arguments.overrides);
  }

  void check_refused(const std::string& text, const Words& overrides,
                     const std::string& message) const {
    CHECK_THAT(refusal_of([&] { read(text, overrides); }), ContainsSubstring(message));
  }
};

// Every key but train.epochs and train.tokens, each away from its default and spelt as deck.ini
// spells it.
constexpr const char* every_key = R"(
[model]
path = /models/my llama
variant = fp16
task = masked
set = n_layer=2
set = rope_scaling={"factor": 2}
init = scaled
freeze = model.layers.[0-7].*

[lora]
rank = 8
alpha = 24
dropout = 0.05
targets = q_proj
targets = v_proj
also-train = lm_head

[preference]
beta = 0.25

[data]
train = 0.7 /data/web
train = 0.3 /data/code
valid = /data/valid-*.txt
valid-fraction = 0.05
field = prompt=question
field = completion=answer
chat-template = /data/chat.jinja
score = last
token-type = uint32
tokenizer = bytes
eos = """# end"" "
sequence-length = 128
shuffle = false
document-mask = true
continue-from = /runs/dense
skip-steps = 5-7
mask-rate = 0.4
cache = /scratch/cache

[train]
steps = 100
global-batch = 32
batch-ramp = 8:50
micro-batch = 4
precision = fp16
residual = fp32
z-loss = 0.0001
seed = 9007199254740993
eval-every = 10
eval-samples = 64
deterministic = false

[optimizer]
name = sgd
lr = 0.30000000000000004
min-lr = 1e-05
warmup-steps = 3
schedule = wsd
decay-steps = 12.5%
beta1 = 0.8
beta2 = 0.99
eps = 1e-06
momentum = 0.5
weight-decay = 0.01
clip-norm = 0
loss-scale = 1024
moments = bf16
spike-sigma = 6

[parallel]
tensor = 2
tensor-parts = 3
pipeline = 3
context = 4
context-mode = ring
head-groups = 2
virtual-stages = 5
expert = 6
expert-tensor = 7
auto = true
machine = /site/machine.json
reduce-dtype = bf16

[memory]
zero = 3
shard-ranks = 8
chunk-size = off
placement = auto
recompute = selective
limit = 70GB

[moe]
balance-loss = 0.01
z-loss = 0.002
bias-rate = 0.002

[checkpoint]
every = 50
keep = 2
keep-every = 1000
shard-size = 512MiB
async = false

[run]
dir = "/runs/try #2"
from = /runs/first
allow-change = optimizer.lr
stop-at = 60
time-limit = 4h
timeout = 0.5s
audit-every = 50
layer-metrics-every = 25
profile = true
)";

TEST_CASE_METHOD(Decks, "every key reaches its field, and deck.ini spells it back") {
  const Settings settings = read(every_key);
  CHECK_THAT(deck_text(settings), Catch::Matchers::EndsWith(every_key));
  for (const Key& key : deck_keys()) {
    CAPTURE(key.name);
    CHECK((key.name == "train.epochs" || key.name == "train.tokens") ==
          key.write(settings).empty());
    CHECK_THAT(command_help(example_command()), ContainsSubstring("--" + key.name + "="));
  }
  CHECK(settings.data.eos == "\"# end\" ");
  CHECK(settings.data.skip_steps == StepRange{5, 7});
  CHECK(settings.model.task == ModelTask::masked);
  CHECK(settings.data.mask_rate == 0.4);
  CHECK(settings.train.seed == 9007199254740993);
  CHECK(settings.train.precision == DType::fp16);
  CHECK(settings.optimizer.lr == 0.1 + 0.2);
  CHECK(settings.optimizer.beta1 == 0.8);
  CHECK(settings.optimizer.schedule == LrSchedule::wsd);
  CHECK(settings.layout.pipeline == 3);
  CHECK(settings.layout.context == 4);
  CHECK(settings.memory.chunk_bytes == 0);
  CHECK(settings.memory.placement == Placement::automatic);
  CHECK(settings.memory.limit_bytes == 70'000'000'000);
  CHECK(settings.checkpoint.every_steps == 50);
  CHECK(settings.checkpoint.every_seconds == 0);
  CHECK(settings.checkpoint.shard_bytes == 512 << 20);
  CHECK(settings.run.time_limit_s == 4 * 3600);
}

TEST_CASE_METHOD(Decks, "the deck.ini of defaults reads back, and may be sent to another run.dir") {
  Settings settings = read("train.epochs = 1.5");
  CHECK(settings.run.dir == fs::current_path() / "runs/small");
  CHECK(deck_text(read(deck_text(settings))) == deck_text(settings));
  settings.train.steps = 30;
  const Settings again = read(deck_text(settings), {"--run.dir=/other"});
  CHECK(again.data.cache_folder == "/other/cache");
  CHECK(result_affecting_values(again) == result_affecting_values(settings));
}

TEST_CASE_METHOD(Decks, "a resume compares values, not spellings, and never the layout") {
  const auto values = [&](const Words& overrides) {
    return result_affecting_values(read("optimizer.lr = 1e-3\nmodel.set = b=1", overrides));
  };
  CHECK(values({"--optimizer.lr=0.001", "--parallel.tensor=2", "--train.micro-batch=2",
                "--memory.zero=3", "--run.stop-at=4"}) == values({}));
  CHECK(values({"--model.set=a=2"}) == values({"--model.set=a=2", "--model.set", "b = 1"}));
  CHECK(values({"--optimizer.lr=0.002"}).at("optimizer.lr") == "0.002");
  CHECK(values({"--train.seed=1"}) != values({}));
}

TEST_CASE_METHOD(Decks, "overrides replace, merge by KEY or take away") {
  const Settings settings =
      read(every_key, {"--data.train=/a", "--data.train", "/b", "--model.set=n_layer=4",
                       "--data.valid=", "--train.epochs=2", "--checkpoint.every=off"});
  CHECK(settings.data.train == Words{"/a", "/b"});
  CHECK(settings.model.set == Words{"n_layer=4", R"(rope_scaling={"factor": 2})"});
  CHECK(settings.data.valid.empty());
  CHECK(settings.train.epochs == 2);
  CHECK(!settings.train.steps);
  CHECK(settings.checkpoint.off());
  CHECK(read(every_key, {"--train.epochs="}).train.steps == 100);
  CHECK(read(every_key, {"--model.set="}).model.set.empty());
  CHECK_THAT(idle_key_notes(settings).at(0), ContainsSubstring("optimizer.beta1 has no effect"));
  CHECK(idle_key_notes(read("")).empty());
}

TEST_CASE_METHOD(Decks, "paths follow the deck, or the working directory") {
  fs::create_directories(folder.path() / "far/away");
  fs::create_directory_symlink("far/away", folder.path() / "link");
  const Settings settings =
      read("model.path = ./link/\nrun.from = link/../old\ndata.tokenizer = t", {"--run.dir=out"});
  CHECK(settings.model.path == folder.path() / "link");
  CHECK(settings.run.from == fs::canonical(folder.path()) / "far/old");
  CHECK(settings.data.tokenizer == folder.path() / "t");
  CHECK(settings.run.dir == fs::current_path() / "out");
  folder.write("$5/a.txt", "text");
  CHECK(read("data.train = $5/*.txt").data.train == Words{folder.path() / "$5/*.txt"});
}

TEST_CASE_METHOD(Decks, "a deck as people save it gives the clean deck's values") {
  const std::string clean = "[train]\nsteps = 10000\nprecision = bf16\n[run]\ndir = /a#b\n";
  std::string utf16 = "\xFF\xFE";
  for (const char c : clean) utf16 += {c, '\0'};
  const Words decks = {
      utf16, "\xEF\xBB\xBF[train]\r\nsteps=1e4\r\n\r\nprecision=bf16\r\n[run]\r\ndir=/a#b",
      "; note\n [ Train ] # note\n\tSTEPS\t=  10_000 ; note\nPrecision = BF16\n[run]\ndir='/a#b'",
      "run.dir = \"/a#b\" # it's \"here\"\ntrain.steps = +10000.0\ntrain.precision = 'bf16'\n",
      "[train]\rsteps = 010000\xC2\xA0#\r[run]\rdir = /a#b/ #\r[train]\rprecision = bf16\r"};
  for (const std::string& deck : decks) {
    CAPTURE(deck);
    CHECK(deck_text(read(deck)) == deck_text(read(clean)));
  }
}

TEST_CASE_METHOD(Decks, "a bad deck is refused with file, line and cause") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"[train]\n\nstep = 1",
       "small.ini, line 3: there is no key train.step. Did you mean train.steps?"},
      {"[train]\nlr = 1", "Did you mean optimizer.lr?"},
      {"[optimizer]\nlearning_rate = 1", "Did you mean optimizer.lr?"},
      {"train.seed = 1\n[train]\nseed = 1", "line 3: train.seed was set before"},
      {"model.set = a=1\nmodel.set = a = 2", "line 2: model.set a was set before"},
      {"train.steps = 1\ntrain.epochs = 1", "line 2: train.epochs is set, but so is train.steps"},
      {"train.steps: 5", "line 1: expected key = value"},
      {"[train", "line 1: expected [section]"},
      {"[train] steps = 1", "line 1: expected [section]"},
      {"train.steps = 10,000", "line 1: train.steps = 10,000: a comma"},
      {"train.steps = 10.000", "decimals or thousands"},
      {"train.steps = 1.5", "a whole number"},
      {"train.steps = 1e30", "too large"},
      {"train.steps = 0", "at least 1"},
      {"optimizer.eps = # later", "the value is missing"},
      {"optimizer.lr = nan", "expected a number"},
      {"optimizer.eps = 0", "above 0"},
      {"optimizer.beta2 = 1", "below 1"},
      {"optimizer.lr = 0.5\noptimizer.min-lr = 1", "above optimizer.lr"},
      {"optimizer.schedule = wsd", "needs optimizer.decay-steps"},
      {"memory.zero = 4", "at most 3"},
      {"memory.limit = 5G", "expected a size"},
      {"run.timeout = 10", "with a unit"},
      {"run.time-limit = 4:30", "with a unit"},
      {"run.dir = $SCRATCH/a", "variables are not replaced"},
      {"run.dir = /scratch/${USER}/a", "variables are not replaced"},
      {"data.train = 0.7 $SCRATCH/web", "line 1: data.train = 0.7 $SCRATCH/web: variables"},
      {"data.valid = ~alice/web", "only ~/ is replaced"},
      {"data.train = -1 a", "from 0 up"},
      {"data.train = 1 a\ndata.train = b", "all sources, or to none"},
      {"data.train = 0 a\ndata.train = 0% b", "every weight is 0"},
      {"data.skip-steps = 1-1e11", "skips more than"},
      {"model.task = causal\ndata.mask-rate = 0.2", "only model.task=masked"},
      {"run.dir = \"a", "not closed"},
      {"data.train = \"a\" \"b\"", "one value a line"},
      {"data.skip-steps = 7-5", "ends before"},
      {"run.allow-change = optimizer.lr, train.step", "Did you mean train.steps?"},
      {"data.mask-rate = 15", "above 0, and at most 1"},
      {"model.task = mlm", "one of: causal, masked, classify"}};
  for (const auto& bad : cases) check_refused(bad.first, {}, bad.second);
  CHECK_THAT(refusal_of([&] { require_training_keys(read("model.path = a")); }),
             ContainsSubstring("data.train is not set"));
}

TEST_CASE_METHOD(Decks, "a bad command line is refused") {
  check_refused("", {"--train.ste=1"}, "Did you mean train.steps?");
  check_refused("", {"--layer=1"}, "Did you mean --layers?");
  check_refused("", {"-x"}, "no option -x");
  check_refused("", {"--train.seed=1", "--train.seed=2"}, "train.seed was set before");
  check_refused("", {"--force", "--force"}, "--force is given twice");
  check_refused("", {"--format=three"}, "one of: one, two");
  check_refused("", {"--run.dir=a\nb"}, "line break");
  check_refused("", {"another.ini"}, "one word too many");
  check_refused("", {"--layers"}, "DECK is missing");
}

TEST_CASE("sizes and times take units") {
  CHECK(parse_bytes("1.5 gib") == 3 << 29);
  CHECK(parse_bytes("5GB") == 5'000'000'000);
  CHECK(parse_bytes("4_096") == 4096);
  CHECK(parse_seconds("1h 30m") == 5400);
  CHECK(parse_seconds("01:30:00") == 5400);
  CHECK(parse_seconds("250ms") == 0.25);
  for (const int64_t bytes : {1LL, 1000LL, 1024LL, 123456789LL, 1LL << 53}) {
    CHECK(parse_bytes(spell_bytes(bytes)) == bytes);
  }
  for (const double seconds : {1e-5, 0.1, 61.0, 86400.0}) {
    CHECK(parse_seconds(spell_seconds(seconds)) == seconds);
  }
}

}  // namespace
}  // namespace weft
