// Which samples a run sees. Token ids count up, so a sample's first token tells which it is.
#include <algorithm>
#include <cmath>

#include "data/draws.h"
#include "tests/data/corpus.h"

namespace weft::testing {
namespace {

Ids first_tokens(TrainingStream& stream, int steps) {
  Ids firsts;
  for (int step = 0; step < steps; ++step) {
    const Batch batch = stream.next();
    for (int64_t row = 0; row < batch.samples; ++row) {
      firsts.push_back(batch.tokens[row * batch.length]);
    }
  }
  return firsts;
}

Ids part(const Ids& ids, int64_t first, int64_t count) {
  return {ids.begin() + first, ids.begin() + first + count};
}

Ids sorted(Ids ids) {
  std::sort(ids.begin(), ids.end());
  return ids;
}

/// Keeps the samples of the source whose ids start at `base`.
Ids from_source(Ids ids, int32_t base) {
  std::erase_if(ids, [&](int32_t id) { return id / 1000 != base / 1000; });
  return ids;
}

/// Sources of 30, 12 and 7 samples.
struct ThreeSources : Corpus {
  std::string a = megatron("a", counting(0, 122));
  std::string b = megatron("b", counting(1000, 49));
  std::string c = megatron("c", counting(2000, 29));
  const BatchShare six{6};
};

TEST_CASE("a shuffle is a permutation, of any size, in which every place is as likely") {
  for (int32_t count : {1, 2, 3, 64, 65, 1000}) {
    Ids order(count);
    for (int32_t i = 0; i < count; ++i) order[i] = narrow(shuffled(i, count, 7, 0));
    CHECK(sorted(order) == counting(0, count));
  }
  std::array<int, 10> times{};
  for (int epoch = 0; epoch < 10000; ++epoch) ++times.at(shuffled(3, 10, 0, epoch));
  for (int count : times) CHECK(std::abs(count - 1000) < 120);

  constexpr int64_t huge = int64_t{1} << 41;
  double mean = 0;
  for (int i = 0; i < 1000; ++i) mean += static_cast<double>(shuffled(i, huge, 0, 0)) / 1000;
  CHECK(mean == Approx(huge / 2).epsilon(0.08));
}

TEST_CASE_METHOD(ThreeSources, "unshuffled, sample i starts at position iT, source after source") {
  options.train = {c, b};
  TrainingStream stream(options, {2});
  const Batch batch = stream.next();
  CHECK(batch.tokens == counting(2000, 8));
  CHECK(batch.labels == counting(2001, 8));
  CHECK(batch.lengths == Ids{4, 4});
  CHECK(stream.samples_per_epoch() == 19);
  const Ids rest = first_tokens(stream, 9);
  CHECK(part(rest, 4, 2) == Ids{2024, 1000});
  CHECK(part(rest, 16, 2) == Ids{1044, 2000});
}

TEST_CASE_METHOD(ThreeSources, "each epoch has every sample once, in an order of its own") {
  options.train = {a, b};
  TrainingStream in_order(options, six);
  const Ids all = first_tokens(in_order, 7);
  options.shuffle = true;
  TrainingStream stream(options, six);
  CHECK(stream.sources(14)[1].epochs == Approx(2));
  const Ids first = first_tokens(stream, 7);
  const Ids second = first_tokens(stream, 7);
  CHECK(sorted(first) == all);
  CHECK(sorted(second) == all);
  CHECK(from_source(first, 0) != from_source(all, 0));
  CHECK(first != second);
  options.seed = 1;
  TrainingStream reseeded(options, six);
  CHECK(first_tokens(reseeded, 7) != first);
}

TEST_CASE_METHOD(ThreeSources, "the epochs asked for take every sample, also once extended") {
  options.train = {a, c};
  options.shuffle = GENERATE(true, false);
  TrainingStream endless(options, {1});
  const Ids expected = first_tokens(endless, 2 * 37);
  Ids seen;
  std::string position;
  int64_t steps = 0;
  for (const auto& [epochs, samples, last_step] :
       {std::tuple(0.5, 19, 4), std::tuple(1.0, 37, 7), std::tuple(2.0, 74, 14)}) {
    TrainingStream stream(options, six);
    if (!position.empty()) stream.restore(position);
    CHECK(stream.end_after(epochs) == last_step);
    for (; steps < last_step; ++steps) {
      for (int32_t id : first_tokens(stream, 1)) seen.push_back(id);
    }
    CHECK(seen == part(expected, 0, samples));
    position = stream.position();
  }
  options.train = {a};
  CHECK(TrainingStream(options, {}).end_after(0.1) == 3);
  CHECK(TrainingStream(options, {}).end_after(1.1) == 33);
}

TEST_CASE_METHOD(ThreeSources, "a validation's sample is fixed, and spread over each source") {
  options.valid = {a, b, c};
  const auto scored = [&](int64_t most) {
    const ValidationSet set(options, most);
    Ids firsts;
    for (int64_t n = 0; n < set.count(); ++n) firsts.push_back(set.read(n, 1).tokens[0]);
    return firsts;
  };
  const Ids ids = scored(8);
  REQUIRE(ids.size() == 8);
  CHECK(from_source(ids, 1000).size() == 2);
  CHECK(from_source(ids, 2000).size() == 2);
  CHECK(ids[0] < 32);
  CHECK(ids[3] >= 92);
  options.seed = 1;
  CHECK(scored(8) == ids);
  CHECK(scored(1).size() == 3);
  CHECK(scored(99).size() == 31 + 12 + 7);
}

TEST_CASE_METHOD(ThreeSources, "a new run finishes the epoch that it takes over, with any seed") {
  options.train = {a};
  options.shuffle = GENERATE(true, false);
  options.seed = 7;
  TrainingStream parent(options, six);
  first_tokens(parent, 2);
  const std::string position = parent.position();
  options.shuffle = true;
  options.seed = 0;
  TrainingStream child(options, six);
  child.take_over(position);
  CHECK(first_tokens(child, 1) == first_tokens(parent, 1));
  TrainingStream resumed(options, six);
  resumed.restore(child.position());
  CHECK(first_tokens(resumed, 2) == first_tokens(parent, 2));
  CHECK(first_tokens(resumed, 5) != first_tokens(parent, 5));
}

TEST_CASE_METHOD(ThreeSources, "a mixture keeps its weights at every step") {
  options.train = {"0.2 " + a, "70% " + b, "0.1 " + c, "0 " + megatron("d", counting(3000, 9))};
  TrainingStream stream(options, {1});
  const Ids ids = first_tokens(stream, 100);
  for (int count = 1; count <= 100; ++count) {
    const auto taken = static_cast<double>(from_source(part(ids, 0, count), 1000).size());
    CHECK(std::abs(taken - 0.7 * count) <= 1);
  }
  CHECK(from_source(ids, 0).size() == 20);
  CHECK(from_source(ids, 3000).empty());
}

TEST_CASE_METHOD(ThreeSources, "a resume in the second epoch on other ranks keeps the order") {
  options.train = GENERATE(true, false) ? std::vector{a, b} : std::vector{"2 " + a, "1 " + b};
  options.shuffle = true;
  TrainingStream unbroken(options, six);
  first_tokens(unbroken, 9);
  const std::string position = unbroken.position();
  const Ids expected = first_tokens(unbroken, 8);
  for (int rank = 0; rank < 3; ++rank) {
    TrainingStream resumed(options, {6, rank, 3});
    resumed.next();  // What was read ahead must not outlast the restore.
    resumed.restore(position);
    for (int step = 0; step < 8; ++step) {
      CHECK(first_tokens(resumed, 1) == part(expected, 6 * step + 2 * rank, 2));
    }
    CHECK(resumed.position() == unbroken.position());
    CHECK(resumed.notes().empty());
  }
}

TEST_CASE_METHOD(ThreeSources, "after a change of mixture, no source starts over") {
  options.shuffle = true;
  Ids seen;
  std::string position;
  for (const auto& entries : {std::vector{"1 " + a, "1 " + b}, std::vector{"1 " + c, "5 " + a},
                              std::vector{"3 " + b, "1 " + c, "2 " + a}}) {
    options.train = entries;
    TrainingStream stream(options, six);
    if (!position.empty()) stream.restore(position);
    for (int32_t id : first_tokens(stream, 2)) seen.push_back(id);
    position = stream.position();
  }
  for (const auto& [entry, base, count] :
       {std::tuple(a, 0, 20), std::tuple(b, 1000, 12), std::tuple(c, 2000, 4)}) {
    options.train = {entry};
    TrainingStream alone(options, {1});
    CHECK(from_source(seen, base) == first_tokens(alone, count));
  }
}

TEST_CASE_METHOD(ThreeSources, "a source is known by its content, then by its name") {
  options.train = {a, b};
  TrainingStream stream(options, six);
  stream.next();
  const SourceSummary before = stream.sources()[0];
  REQUIRE(before.epochs > 0);
  const auto in_place_of_a = [&](const std::string& entry) {
    options.train = {entry, b};
    TrainingStream resumed(options, six);
    resumed.restore(stream.position());
    return resumed.sources()[0];
  };
  const SourceSummary moved = in_place_of_a(megatron("moved", counting(0, 122)));
  CHECK(moved.epochs == before.epochs);
  CHECK(moved.fingerprint == before.fingerprint);
  CHECK(in_place_of_a(c).epochs == 0);
  Ids ids = counting(0, 122);
  ids[60] = 0;
  const SourceSummary edited = in_place_of_a(megatron("a", ids));
  CHECK(edited.epochs == before.epochs);
  CHECK(edited.fingerprint != before.fingerprint);
  CHECK_THAT(refusal_of([&] { stream.restore("{}"); }), ContainsSubstring("data position"));
}

TEST_CASE_METHOD(ThreeSources, "skipped steps' batches are passed over once") {
  options.train = {a};
  const BatchShare one{1};
  TrainingStream plain(options, one);
  first_tokens(plain, 3);

  options.skip_steps = {3, 5};
  TrainingStream stream(options, one);
  CHECK(first_tokens(stream, 3) == Ids{0, 4, 20});
  TrainingStream resumed(options, one);
  resumed.restore(stream.position());
  CHECK(first_tokens(resumed, 3) == Ids{24, 28, 32});
  resumed.restore(plain.position());  // The key is new, and the checkpoint lies inside the range.
  CHECK(first_tokens(resumed, 2) == Ids{20, 24});
}

TEST_CASE_METHOD(ThreeSources, "a new run takes over the position, also at another length") {
  options.train = {a};
  TrainingStream parent(options, six);
  parent.next();
  options.sequence_length = 8;
  options.skip_steps = {2, 2};
  TrainingStream child(options, {1});
  child.take_over(parent.position());
  CHECK(first_tokens(child, 2) == Ids{24, 40});
}

TEST_CASE_METHOD(Corpus, "masks follow BERT's recipe, and depend on the sample and not the rank") {
  Ids ids(40000, 6);
  for (size_t i = 0; i < ids.size(); i += 100) ids[i] = 2;
  options.train = {megatron("a", ids)};
  options.task = ModelTask::masked;
  options.sequence_length = 100;
  options.mask_rate = 0.25;
  options.model_tokenizer = tiny_bert();
  TrainingStream stream(options, {400});
  const Batch batch = stream.next();
  std::map<int32_t, double> shown;
  int misplaced = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    const bool picked = batch.labels[i] != no_label;
    if (picked) shown[batch.tokens[i]] += 1 / static_cast<double>(batch.labelled());
    misplaced += (picked ? ids[i] == 2 || batch.labels[i] != ids[i] : batch.tokens[i] != ids[i]);
  }
  CHECK(misplaced == 0);
  CHECK(batch.labelled() == Approx(0.25 * 39600).epsilon(0.03));
  CHECK(shown[4] == Approx(0.8 + 0.1 / 11).margin(0.015));
  CHECK(shown[6] == Approx(0.1 + 0.1 / 11).margin(0.015));
  CHECK(shown.size() == 11);

  CHECK(TrainingStream(options, {400, 3, 200}).next().tokens == part(batch.tokens, 600, 200));
  CHECK((stream.next().labels != batch.labels));
  CHECK((read_all(options.train).labels == read_all(options.train).labels));
  options.tokenizer = "bytes";
  CHECK_THAT(refusal_of([&] { prepare_data(options); }), ContainsSubstring("[MASK]"));
}

}  // namespace
}  // namespace weft::testing
