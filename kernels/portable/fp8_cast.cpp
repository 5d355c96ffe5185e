#include "kernels/fp8.h"
#include "kernels/portable/fp8_number.h"
#include "kernels/portable/fp8_sources.h"

namespace weft::kernels {
namespace {

using namespace portable;

// A team casts a tile. Each lane takes a square patch of it, which it transposes in registers.
constexpr int patch_edge = cast_width;
constexpr int tile_edge = 128;
constexpr int tile_patches = (tile_edge / patch_edge) * (tile_edge / patch_edge);

/// Scales lie this many binades apart. The wider the steps, the more often a guess is right, and
/// the less of the format's range is used: at worst 16 of E4M3's 18 binades, and 24 of E5M2's 32.
template <class Format>
constexpr int scale_step = std::is_same_v<Format, E4M3> ? 2 : 8;

/// The corner of a patch in its tile. A warp's patches lie 8 across and 4 down, so that it reads
/// and writes whole sectors of memory in both orientations.
struct Corner {
  WEFT_INLINE explicit Corner(int patch)
      : row((patch / 64 * 4 + patch / 8 % 4) * patch_edge),
        col((patch / 32 % 2 * 8 + patch % 8) * patch_edge) {}

  int row;
  int col;
};

WEFT_INLINE void store_bytes(uint8_t* to, uint32_t first, uint32_t second) {
  const uint64_t bytes = uint64_t{second} << 32 | first;
  memcpy(__builtin_assume_aligned(to, sizeof bytes), &bytes, sizeof bytes);
}

WEFT_INLINE float power_of_two(int exponent) {
  return from_bits(static_cast<uint32_t>(exponent + 127) << 23);
}

/// The power of two that brings `most` just inside the format.
template <class Format>
WEFT_INLINE int exponent_for(float most) {
  constexpr int limit = 120;  // A multiple of every step.
  // A fraction above 1.75 would not fit under the format's top exponent, so it carries.
  const int room = Format::top_exponent + 127 - static_cast<int>((bits_of(most) + 0x1fffff) >> 23);
  return ((room < limit ? room : limit) + limit) / scale_step<Format> * scale_step<Format> - limit;
}

/// What the first pass leaves for the second.
struct Findings {
  float* largest;  ///< One for each of its teams.
  int teams;
  float* multiplier;  ///< The one that it used.
};

template <class Source, class Format>
struct Cast {
  static constexpr int parts = Source::parts;
  /// How many rows a lane reads before it casts any.
  static constexpr int batch = sizeof(typename Source::Input) > 32 ? patch_edge / 2 : patch_edge;

  /// A patch of each part, by [part][rows / 4][columns / 4].
  using Patches = ByteSquare[parts][2][2];

  Source source;
  int64_t rows;
  int64_t cols;  ///< Of one part.
  Divider by_tile_row;
  Matrix<uint8_t> out_rows;
  Matrix<uint8_t> out_columns;
  float* guess;
  float* scale;
  Findings findings;
  bool is_first_pass;

  WEFT_INLINE void operator()(const Team& team) const {
    const float factor = is_first_pass ? *guess : settle_scale(team);
    if (!is_first_pass && factor == *findings.multiplier) return;
    Fold<cast_width> seen;
    for (int64_t turn = 0; team.row(turn) >= 0; ++turn) {
      const Divider::Result tile = by_tile_row(team.row(turn));
      for (int patch = team.lane; patch < tile_patches; patch += team.lanes) {
        const int64_t row = tile.quotient * tile_edge + Corner(patch).row;
        const int64_t col = tile.remainder * tile_edge + Corner(patch).col;
        if (row >= rows || col >= cols) continue;
        Patches patches;
        cast(row, col, factor, patches, seen);
        if (out_columns) write_transposed(row, col, patches);
      }
    }
    if (!is_first_pass) return;
    const float most = team.max(seen.max());
    if (team.lane == 0) findings.largest[team.index] = most;
    if (team.lane == 0 && team.index == 0) *findings.multiplier = factor;
  }

  /// Returns the right multiplier. For every team to work it out costs less than another launch.
  WEFT_INLINE float settle_scale(const Team& team) const {
    float most = 0;
    team.each_pack<1>(findings.teams,
                      [&](int, int i) { most = larger(most, findings.largest[i]); });
    most = team.max(most);
    const int exponent = exponent_for<Format>(most);
    if (team.lane == 0 && team.index == 0) {
      *guess = power_of_two(exponent);
      *scale = most > FLT_MAX ? NAN : power_of_two(-exponent);
    }
    return power_of_two(exponent);
  }

  WEFT_INLINE void cast(int64_t row, int64_t col, float factor, Patches& patches,
                        Fold<cast_width>& seen) const {
    const auto columns = read_columns(source, col);
    WEFT_UNROLL
    for (int first = 0; first < patch_edge; first += batch) {
      typename Source::Input in[batch];
      WEFT_UNROLL
      for (int i = 0; i < batch; ++i) in[i] = source.read(row + first + i, col);
      WEFT_UNROLL
      for (int i = first; i < first + batch; ++i) {
        const auto values = source.compute(columns, in[i - first]);
        WEFT_UNROLL
        for (int part = 0; part < parts; ++part) {
          const CastPack& v = values.packs[part];
          seen.raise(generate<cast_width>([&](int j) { return fabsf(v[j]); }));
          const CastPack s = generate<cast_width>([&](int j) { return v[j] * factor; });
          const uint32_t left = Format::encode(s[0], s[1], s[2], s[3]);
          const uint32_t right = Format::encode(s[4], s[5], s[6], s[7]);
          patches[part][i / 4][0].rows[i % 4] = left;
          patches[part][i / 4][1].rows[i % 4] = right;
          if (out_rows) store_bytes(out_rows.at(row + i, part * cols + col), left, right);
        }
      }
    }
  }

  WEFT_INLINE void write_transposed(int64_t row, int64_t col, const Patches& patches) const {
    WEFT_UNROLL
    for (int quad = 0; quad < 2 * parts; ++quad) {
      const ByteSquare top = patches[quad / 2][0][quad % 2].transposed();
      const ByteSquare bottom = patches[quad / 2][1][quad % 2].transposed();
      const int64_t first = quad / 2 * cols + col + quad % 2 * 4;
      WEFT_UNROLL
      for (int i = 0; i < 4; ++i) {
        store_bytes(out_columns.at(first + i, row), top.rows[i], bottom.rows[i]);
      }
    }
  }
};

/// What a launch needs to know of any source.
struct Inputs {
  const char* label;
  int64_t bytes;
};

Inputs checked_inputs(const char* label, std::initializer_list<Tensor> matrices) {
  for (const Tensor& matrix : matrices) expect(matrix.dtype == DType::bf16, "bf16 to cast to fp8");
  expect(aligned<cast_width>(matrices), "rows on 16 bytes to cast to fp8");
  return {label, bytes_of(matrices)};
}

struct Caster {
  Stream& stream;
  Tensor shape;
  const Tensor& guess;
  const Factor& out;

  DType format() const { return out.rows ? out.rows.dtype : out.columns.dtype; }

  template <class Format, class Source>
  void run(const Inputs& inputs, const Source& source) const {
    expect(format() == (std::is_same_v<Format, E4M3> ? DType::fp8 : DType::fp8_wide),
           "gradients alone in the wide fp8");
    const int64_t cols = shape.cols / Source::parts;
    const int64_t across = divide_up(cols, tile_edge);
    const int64_t tiles = across * divide_up(shape.rows, tile_edge);
    const Buffer scratch = stream.allocate(DType::fp32, 1, tiles + 1);
    const Launch launch(stream, inputs.label,
                        {inputs.bytes + bytes_of({out.rows, out.columns}), 4 * shape.size()});
    if (launch.dry()) return;

    const Findings findings{scratch.as<float>(), narrow(tiles), scratch.as<float>() + tiles};
    constexpr int resident = sizeof(typename Source::Input) > 16 ? 512 : 1024;
    const auto pass = [&](int64_t teams, bool is_first) {
      for_each_team<tile_patches, resident>(
          stream, inputs.label,
          {tiles, tile_edge * tile_edge, teams, lanes_for(tile_patches, 1, tile_patches)},
          Cast<Source, Format>{source, shape.rows, cols, Divider(across), out.rows, out.columns,
                               guess.as<float>(), out.scale.as<float>(), findings, is_first});
    };
    pass(tiles, true);
    // The host never learns whether this pass has work, so it has few teams, to end quickly.
    pass(std::min(tiles, resident_teams(stream, tile_patches, 512)), false);
  }

  void operator()(const Tensor& x) const {
    const Inputs inputs = checked_inputs("cast_to_fp8", {x});
    format() == DType::fp8 ? run<E4M3>(inputs, PlainSource{x}) : run<E5M2>(inputs, PlainSource{x});
  }

  void operator()(const Normalized& values) const {
    const auto& [norm, x, statistics] = values;
    expect(absent_or_vector(norm.weight, DType::fp32, x.cols) &&
               absent_or_vector(statistics, DType::fp32, 2 * x.rows) &&
               aligned<cast_width>({norm.weight, norm.bias}),
           "a norm of whole rows");
    run<E4M3>(checked_inputs("norm_to_fp8", {x}),
              NormalizedSource{x, statistics.as<float>(), norm.weight.as<float>(),
                               norm.bias.as<float>()});
  }

  void operator()(const Activated& values) const {
    const auto& [activation, x] = values;
    const Inputs inputs = checked_inputs("activation_to_fp8", {x});
    activation.gated ? run<E4M3>(inputs, ActivatedSource<2>{activation.kind, x, shape.cols})
                     : run<E4M3>(inputs, ActivatedSource<1>{activation.kind, x, shape.cols});
  }

  void operator()(const ActivationGradient& values) const {
    const auto& [activation, x, d_out] = values;
    expect(absent_or_like(d_out, shape_of(Activated{activation, x})),
           "an activation's input to match its output");
    const Inputs inputs = checked_inputs("activation_backward_to_fp8", {x, d_out});
    activation.gated
        ? run<E5M2>(inputs, ActivationGradientSource<2>{{activation.kind, x, d_out.cols}, d_out})
        : run<E5M2>(inputs, ActivationGradientSource<1>{{activation.kind, x, d_out.cols}, d_out});
  }
};

}  // namespace

Tensor shape_of(const Values& values) {
  const Tensor x = std::visit(
      []<class Kind>(const Kind& kind) -> Tensor {
        if constexpr (std::is_same_v<Kind, Tensor>) {
          return kind;
        } else {
          return kind.x;
        }
      },
      values);
  const auto* activated = std::get_if<Activated>(&values);
  const bool halved = activated != nullptr && activated->activation.gated;
  return Tensor::over(nullptr, x.dtype, x.rows, halved ? x.cols / 2 : x.cols);
}

void cast_to_fp8(Stream& stream, const Values& values, const Tensor& guess, const Factor& out) {
  const Tensor shape = shape_of(values);
  const Caster caster{stream, shape, guess, out};
  expect(shape.size() > 0 && shape.rows % fp8_unit == 0 && shape.cols % fp8_unit == 0,
         "an fp8 matrix whose sides are multiples of 16");
  expect(absent_or_like(out.rows, Tensor::over(nullptr, caster.format(), shape.rows, shape.cols)) &&
             absent_or_like(out.columns,
                            Tensor::over(nullptr, caster.format(), shape.cols, shape.rows)) &&
             out.rows.stride % fp8_unit == 0 && out.columns.stride % fp8_unit == 0,
         "an fp8 matrix and its transpose like the values");
  expect(guess && absent_or_vector(guess, DType::fp32, 1) && out.scale &&
             absent_or_vector(out.scale, DType::fp32, 1),
         "a scale and a guess of one fp32");
  std::visit(caster, values);
}

}  // namespace weft::kernels
