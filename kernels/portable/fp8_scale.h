// How a cast to fp8 finds its scale. A cast's kernel has a Scaling, and runs once for each pass.
#pragma once

#include <atomic>

#include "kernels/fp8.h"
#include "kernels/portable/fp8_number.h"
#include "kernels/portable/launch.h"

namespace weft::portable {

constexpr int cast_width = 8;
using CastPack = Floats<cast_width>;

/// A pack in fp8.
struct CastBytes {
  uint32_t left;
  uint32_t right;

  WEFT_INLINE void store(uint8_t* to) const {
    const uint64_t bytes = uint64_t{right} << 32 | left;
    memcpy(__builtin_assume_aligned(to, sizeof bytes), &bytes, sizeof bytes);
  }
};

/// `guess` casts and finds the largest value, and `repair` casts again if the guess was wrong.
/// `known` stands alone, for values whose scale an earlier cast has found.
enum class Pass { guess, repair, known };

template <class Format>
struct Scaling {
  Pass pass;
  float* state;  ///< ScaleGuess::now(), or the known scale.
  float* next_state;
  float* scale;
  float* scale_copy;  ///< Optional.

  /// One team's part in a pass.
  struct Progress {
    float multiplier;  ///< 0 if there is nothing to do.
    float reported = 0;
    Fold<cast_width> seen{0};

    WEFT_INLINE CastBytes encode(const CastPack& values, float by) {
      seen.raise(generate<cast_width>([&](int i) { return fabsf(values[i]); }));
      const CastPack s = generate<cast_width>([&](int i) { return values[i] * by; });
      return {Format::encode(s[0], s[1], s[2], s[3]), Format::encode(s[4], s[5], s[6], s[7])};
    }
  };

  WEFT_INLINE Progress start(const Team& team) const {
    if (pass == Pass::guess) return {state[0], team.lane == 0 ? largest_so_far() : 0};
    const bool leads = team.lane == 0 && team.index == 0;
    if (pass == Pass::known) {
      if (leads) *scale = *state;
      return {1 / *state};
    }
    const int exponent = exponent_for(state[1]);
    if (leads) {
      next_state[0] = power_of_two(exponent);
      next_state[1] = 0;
      *scale = state[1] > FLT_MAX ? NAN : power_of_two(-exponent);
      if (scale_copy != nullptr) *scale_copy = *scale;
    }
    return {power_of_two(exponent) == state[0] ? 0 : power_of_two(exponent)};
  }

  WEFT_INLINE void finish(const Team& team, const Progress& progress) const {
    if (pass != Pass::guess) return;
    const float most = team.max(progress.seen.max());
    // Few teams have news, so few queue at this one address.
    if (team.lane == 0 && most > progress.reported) report(most);
  }

 private:
  /// Scales lie this many binades apart. The wider the steps, the more often a guess is right, and
  /// the less of the format's range is used: at worst 16 of E4M3's 18 binades, and 24 of E5M2's 32.
  static constexpr int step = std::is_same_v<Format, E4M3> ? 2 : 8;

  WEFT_INLINE static float power_of_two(int exponent) {
    return from_bits(static_cast<uint32_t>(exponent + 127) << 23);
  }

  /// The power of two that brings `most` just inside the format.
  WEFT_INLINE static int exponent_for(float most) {
    constexpr int limit = 120;  // A multiple of every step.
    // A fraction above 1.75 would not fit under the format's top exponent, so it carries.
    const int room =
        Format::top_exponent + 127 - static_cast<int>((bits_of(most) + 0x1fffff) >> 23);
    return ((room < limit ? room : limit) + limit) / step * step - limit;
  }

#ifdef __CUDACC__
  WEFT_INLINE float largest_so_far() const { return __ldcg(state + 1); }
  WEFT_INLINE void report(float most) const {
    atomicMax(reinterpret_cast<uint32_t*>(state + 1), bits_of(most));  // Their bits order them.
  }
#else
  float largest_so_far() const { return std::atomic_ref(state[1]).load(); }
  void report(float most) const {
    float held = 0;
    while (held < most && !std::atomic_ref(state[1]).compare_exchange_weak(held, most)) {
    }
  }
#endif
};

/// Calls `run(scaling, teams)` for both passes of work that `teams` teams of `lanes` could share.
template <class Format, class Run>
void guess_and_repair(Stream& stream, kernels::ScaleGuess& guess, const Tensor& scale,
                      const Tensor& scale_copy, int64_t teams, int lanes, const Run& run) {
  auto* state = guess.now().as<float>();
  Scaling<Format> scaling{Pass::guess, state, guess.advance().as<float>(), scale.as<float>(),
                          scale_copy.as<float>()};
  run(scaling, teams);
  // The host never learns whether this pass has work, so it has few teams, to end quickly.
  scaling.pass = Pass::repair;
  run(scaling, std::min(teams, resident_teams(stream, lanes, 512)));
}

/// The cast of a Normalized to rows, which is a norm's kernel and not a tile's.
void normalize_to_fp8(Stream& stream, const kernels::Normalized& values, kernels::ScaleGuess& guess,
                      const kernels::Factor& out);

}  // namespace weft::portable
