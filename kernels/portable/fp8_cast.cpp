#include "kernels/elementwise.h"
#include "kernels/fp8.h"
#include "kernels/portable/fp8_sources.h"
#include "kernels/portable/fp8_tiles.h"
#include "kernels/portable/routing_shapes.h"

namespace weft::kernels {
namespace {

using namespace portable;

/// The profile label and the input size of a cast, whatever its source.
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
  ScaleGuess& guess;
  const Factor& out;
  const Tensor& offsets;

  DType format() const { return out.rows ? out.rows.dtype : out.columns.dtype; }
  int64_t experts() const { return offsets ? experts_of(offsets) : 0; }
  int64_t transposed_cols() const {
    return offsets ? transposed_start(experts(), shape.rows) : shape.rows;
  }

  template <class Format, class Source>
  void run(const Inputs& inputs, const Source& source, const Tensor& known_scale = {}) const {
    expect(format() == (std::is_same_v<Format, E4M3> ? DType::fp8 : DType::fp8_wide),
           "gradients alone in the wide fp8");
    const int64_t written = shape.size() * (out.rows && out.columns ? 2 : 1);
    const Launch launch(stream, inputs.label, {inputs.bytes + written, 4 * shape.size()});
    if (launch.dry()) return;

    using Kernel = CastTiles<Source, Format>;
    const int64_t cols = shape.cols / Source::parts;
    const int64_t across = divide_up(cols, tile_edge);
    const int64_t tiles = across * divide_up(transposed_cols(), tile_edge);
    const TileRows tile_rows{shape.rows, offsets.as<int32_t>(), narrow(experts())};
    const auto pass = [&](const Scaling<Format>& scaling, int64_t teams) {
      for_each_team<tile_patches, Kernel::resident>(
          stream, inputs.label,
          {tiles, tile_edge * tile_edge, teams, lanes_for(tile_patches, 1, tile_patches)},
          Kernel{source, tile_rows, cols, Divider(across), out.rows, out.columns, scaling});
    };
    if (known_scale) {
      pass({Pass::known, known_scale.as<float>(), nullptr, out.scale.as<float>()}, tiles);
    } else {
      guess_and_repair<Format>(stream, guess, out.scale, {}, tiles, tile_patches, pass);
    }
  }

  void operator()(const Tensor& x) const {
    const Inputs inputs = checked_inputs("cast_to_fp8", {x});
    format() == DType::fp8 ? run<E4M3>(inputs, PlainSource{x}) : run<E5M2>(inputs, PlainSource{x});
  }

  void operator()(const Normalized& values) const {
    const auto& [norm, x, statistics, scale] = values;
    expect(absent_or_vector(norm.weight, DType::fp32, x.cols) && statistics &&
               absent_or_vector(statistics, DType::fp32, 2 * x.rows) && scale &&
               aligned<cast_width>({norm.weight, norm.bias}) && !offsets,
           "a norm of whole rows");
    expect(!(out.rows && out.columns) && format() == DType::fp8, "a norm's casts one at a time");
    expect((x.dtype == DType::bf16 || x.dtype == DType::fp32) && aligned<cast_width>({x}),
           "a norm's input in bf16 or fp32, with rows on 16 bytes");
    if (out.rows) return normalize_to_fp8(stream, values, guess, out);
    x.dtype == DType::fp32 ? transpose<float>(values) : transpose<Bf16>(values);
  }

  template <class X>
  void transpose(const Normalized& values) const {
    const Norm& norm = values.norm;
    run<E4M3>({"norm_to_fp8_transpose", values.x.bytes()},
              NormalizedSource<X>{values.x, values.statistics.as<float>(), norm.weight.as<float>(),
                                  norm.bias.as<float>()},
              values.scale);
  }

  void operator()(const RotaryGradient& values) const {
    const auto& [table, positions, x, rotated_cols] = values;
    expect(table.dtype == DType::fp32 && table.cols % fp8_unit == 0 && x.cols % table.cols == 0 &&
               rotated_cols % table.cols == 0 && aligned<cast_width>({table}) && positions &&
               absent_or_vector(positions, DType::i32, x.rows),
           "whole heads, and an i32 position for each row");
    const int64_t half = table.cols / 2;
    run<E5M2>(
        checked_inputs("rotate_to_fp8", {x}),
        RotaryGradientSource{x, table, positions.as<int32_t>(), Divider(half), half, rotated_cols});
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

ScaleGuess::ScaleGuess(Stream& stream, float multiplier)
    : turns_(stream.allocate(DType::fp32, 2, 2)) {
  fill(stream, multiplier, now().col_range(0, 1));
  fill(stream, 0, now().col_range(1, 1));
}

void cast_to_fp8(Stream& stream, const Values& values, ScaleGuess& guess, const Factor& out,
                 const Tensor& offsets) {
  const Tensor shape = shape_of(values);
  const Caster caster{stream, shape, guess, out, offsets};
  expect(shape.cols > 0 && shape.cols % fp8_unit == 0 && caster.transposed_cols() > 0 &&
             caster.transposed_cols() % fp8_unit == 0,
         "an fp8 matrix whose sides are multiples of 16");
  const auto like = [&](const Tensor& tensor, int64_t rows, int64_t cols) {
    return absent_or_like(tensor, Tensor::over(nullptr, caster.format(), rows, cols)) &&
           tensor.stride % fp8_unit == 0;
  };
  expect(like(out.rows, shape.rows, shape.cols) &&
             like(out.columns, shape.cols, caster.transposed_cols()),
         "an fp8 matrix and its transpose like the values");
  expect(out.scale && absent_or_vector(out.scale, DType::fp32, 1), "a scale of one fp32");
  std::visit(caster, values);
}

}  // namespace weft::kernels
