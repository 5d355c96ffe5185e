#include "generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "data/draws.h"

namespace weft {
namespace {

void penalise(std::vector<float>& logits, std::span<const int32_t> so_far, float penalty) {
  if (penalty == 1) return;
  for (const int32_t id : std::set(so_far.begin(), so_far.end())) {
    logits[id] = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
  }
}

/// Returns the `count` likeliest tokens in order, or all if `count` is 0. Ties go to the lower id.
std::vector<int32_t> likeliest(const std::vector<float>& logits, int64_t count) {
  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  if (count == 0 || count > std::ssize(ids)) count = std::ssize(ids);
  std::partial_sort(ids.begin(), ids.begin() + count, ids.end(), [&](int32_t a, int32_t b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  });
  ids.resize(count);
  return ids;
}

}  // namespace

int32_t choose_token(std::vector<float> logits, std::span<const int32_t> so_far,
                     const Sampling& sampling) {
  penalise(logits, so_far, static_cast<float>(sampling.repetition_penalty));
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    fail("the logits after {} tokens are not finite. Check the weights, or try a wider --precision",
         so_far.size());
  }
  if (sampling.temperature == 0) return likeliest(logits, 1)[0];

  const std::vector<int32_t> ids = likeliest(logits, sampling.top_k);
  std::vector<double> mass_up_to(ids.size());
  double mass = 0;
  int64_t above_min_p = 0;
  for (size_t rank = 0; rank < ids.size(); ++rank) {
    const double odds =
        std::exp((double{logits[ids[rank]]} - logits[ids[0]]) / sampling.temperature);
    above_min_p += odds >= sampling.min_p ? 1 : 0;
    mass += odds;
    mass_up_to[rank] = mass;
  }
  // Keep the smallest set of tokens whose probability reaches top_p, and then apply min_p.
  const auto last = std::min(std::ranges::lower_bound(mass_up_to, sampling.top_p * mass),
                             mass_up_to.begin() + (above_min_p - 1));
  const uint64_t bits =
      draw(sampling.seed, DrawPurpose::generation, {std::ssize(so_far), 0, 0, 0})[0];
  const double point = unit_fraction(bits) * *last;
  return ids[std::upper_bound(mass_up_to.begin(), last, point) - mass_up_to.begin()];
}

}  // namespace weft
