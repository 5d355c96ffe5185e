// Scale selection for fp8 casts. Each cast kernel holds a Scaling, and is launched once per Pass.
#pragma once

#include <atomic>

#include "kernels/fp8.h"
#include "kernels/portable/fp8_number.h"
#include "kernels/portable/launch.h"

namespace weft::portable {

constexpr int cast_width = 8;
using CastPack = Floats<cast_width>;

/// One pack after conversion to fp8.
struct CastBytes {
  uint32_t left;
  uint32_t right;

  WEFT_INLINE void store(uint8_t* to) const {
    const uint64_t bytes = uint64_t{right} << 32 | left;
    memcpy(__builtin_assume_aligned(to, sizeof bytes), &bytes, sizeof bytes);
  }
};

/// The `guess` pass casts with the guessed scale and finds the amax. The `repair` pass casts again
/// if the guess was wrong. A `known` pass runs alone, for values whose scale an earlier cast found.
enum class Pass { guess, repair, known };

template <class Format>
struct Scaling {
  Pass pass;
  float* state;  ///< Points to ScaleGuess::now() or, in a `known` pass, to the scale.
  float* next_state;
  float* scale;
  float* scale_copy;  ///< Optional.

  /// One team's state during a pass.
  struct Progress {
    float multiplier;  ///< The inverse of the scale, or 0 if a repair pass has nothing to do.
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
    // Only a team that exceeds the amax it saw at its start issues the atomic, which keeps
    // contention on that address low.
    if (team.lane == 0 && most > progress.reported) report(most);
  }

 private:
  /// Scales are powers of two whose exponents are multiples of this. A larger step makes a guess
  /// right more often, but uses less of the format's range: in the worst case 16 of E4M3's 18
  /// binades, and 24 of E5M2's 32.
  static constexpr int step = std::is_same_v<Format, E4M3> ? 2 : 8;

  WEFT_INLINE static float power_of_two(int exponent) {
    return from_bits(static_cast<uint32_t>(exponent + 127) << 23);
  }

  /// Returns the largest allowed exponent e for which `most` * 2^e still fits the format.
  WEFT_INLINE static int exponent_for(float most) {
    constexpr int limit = 120;  // This must be a multiple of every `step`.
    // A significand above 1.75 would overflow at the format's top exponent, so the addition carries
    // it into the next binade.
    const int room =
        Format::top_exponent + 127 - static_cast<int>((bits_of(most) + 0x1fffff) >> 23);
    return ((room < limit ? room : limit) + limit) / step * step - limit;
  }

#ifdef __CUDACC__
  WEFT_INLINE float largest_so_far() const { return __ldcg(state + 1); }
  WEFT_INLINE void report(float most) const {
    // Non-negative floats have the same order as their bit patterns.
    atomicMax(reinterpret_cast<uint32_t*>(state + 1), bits_of(most));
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

/// Calls `run(scaling, teams)` for the guess pass and then for the repair pass. The work can be
/// divided among at most `teams` teams of `lanes` lanes.
template <class Format, class Run>
void guess_and_repair(Stream& stream, kernels::ScaleGuess& guess, const Tensor& scale,
                      const Tensor& scale_copy, int64_t teams, int lanes, const Run& run) {
  auto* state = guess.now().as<float>();
  Scaling<Format> scaling{Pass::guess, state, guess.advance().as<float>(), scale.as<float>(),
                          scale_copy.as<float>()};
  run(scaling, teams);
  // The host cannot know whether a repair is needed, so it always launches this pass, with few
  // teams so that an idle pass ends quickly.
  scaling.pass = Pass::repair;
  run(scaling, std::min(teams, resident_teams(stream, lanes, 512)));
}

/// Does the row-major cast of a Normalized. It is a norm kernel (see norm_forward.cpp), not the
/// tiled cast kernel.
void normalize_to_fp8(Stream& stream, const kernels::Normalized& values, kernels::ScaleGuess& guess,
                      const kernels::Factor& out);

}  // namespace weft::portable
