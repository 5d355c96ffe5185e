// The kernel that casts a source to fp8, both row-major and transposed. A team handles one tile,
// and each lane handles a square patch of the tile, which it transposes in registers.
#pragma once

#include "kernels/portable/fp8_scale.h"

namespace weft::portable {

constexpr int patch_edge = cast_width;
constexpr int tile_edge = kernels::expert_spacing;
constexpr int tile_patches = (tile_edge / patch_edge) * (tile_edge / patch_edge);

/// The top-left corner of a patch within its tile. A warp's patches are arranged 8 across and 4
/// down, so that it reads and writes whole memory sectors in both orientations.
struct Corner {
  WEFT_INLINE explicit Corner(int patch)
      : row((patch / 64 * 4 + patch / 8 % 4) * patch_edge),
        col((patch / 32 % 2 * 8 + patch % 8) * patch_edge) {}

  int row;
  int col;
};

/// Maps a tile to its source rows. The tile grid is defined on the transposed output, where the
/// experts are spaced so that no two share a tile.
struct TileRows {
  struct Span {
    int64_t first;
    int64_t end;  ///< The end of the rows of the tile's expert or, without experts, of all rows.
  };

  int64_t rows;
  const int32_t* offsets;  ///< Optional.
  int experts;

  WEFT_INLINE Span operator()(int64_t first_transposed) const {
    if (offsets == nullptr) return {first_transposed, rows};
    const auto start = [&](int expert) {
      return kernels::transposed_start(expert, offsets[expert]);
    };
    int expert = 0;
    for (int after = experts; after - expert > 1;) {
      const int middle = (expert + after) / 2;
      (start(middle) <= first_transposed ? expert : after) = middle;
    }
    return {offsets[expert] + first_transposed - start(expert), offsets[expert + 1]};
  }
};

template <class Source, class Format>
struct CastTiles {
  static constexpr int parts = Source::parts;
  /// The number of rows that a lane loads before it casts any, to hide memory latency.
  static constexpr int batch = sizeof(typename Source::Input) > 32 ? patch_edge / 2 : patch_edge;
  static constexpr int resident = sizeof(typename Source::Input) > 16 ? 512 : 1024;

  using Progress = typename Scaling<Format>::Progress;
  using Patch = CastBytes[patch_edge];

  Source source;
  TileRows tile_rows;
  int64_t cols;  ///< The width of one part.
  Divider by_tile_row;
  Matrix<uint8_t> out_rows;
  Matrix<uint8_t> out_columns;
  Scaling<Format> scaling;

  WEFT_INLINE void operator()(const Team& team) const {
    Progress progress = scaling.start(team);
    if (scaling.pass == Pass::repair && progress.multiplier == 0) return;
    for (int64_t turn = 0; team.row(turn) >= 0; ++turn) {
      const Divider::Result tile = by_tile_row(team.row_from_end(turn));
      const TileRows::Span span = tile_rows(tile.quotient * tile_edge);
      for (int patch = team.lane; patch < tile_patches; patch += team.lanes) {
        const Corner corner(patch);
        const int64_t col = tile.remainder * tile_edge + corner.col;
        const int64_t first_of_unit = corner.row / kernels::fp8_unit * kernels::fp8_unit;
        if (span.first + first_of_unit >= span.end || col >= cols) continue;
        cast_patch(span.first + corner.row, span.end, tile.quotient * tile_edge + corner.row,
                   source.columns(col), progress);
      }
    }
    scaling.finish(team, progress);
  }

  /// Casts one patch. Rows at or past `end` become zeros in the transpose. To stay in bounds, the
  /// last valid row is loaded in their place.
  template <class Columns>
  WEFT_INLINE void cast_patch(int64_t row, int64_t end, int64_t transposed_col, const Columns& at,
                              Progress& progress) const {
    const int real = end - row < patch_edge ? static_cast<int>(end - row) : patch_edge;
    const auto source_row = [&](int i) { return row + (i < real ? i : real - 1); };
    Patch patches[parts];
    WEFT_UNROLL
    for (int first = 0; first < patch_edge; first += batch) {
      typename Source::Input in[batch];
      WEFT_UNROLL
      for (int i = 0; i < batch; ++i) in[i] = source.read(source_row(first + i), at);
      WEFT_UNROLL
      for (int i = first; i < first + batch; ++i) {
        const auto values = source.compute(source_row(i), at, in[i - first]);
        WEFT_UNROLL
        for (int part = 0; part < parts; ++part) {
          patches[part][i] =
              progress.encode(values.packs[part], i < real ? progress.multiplier : 0);
        }
      }
    }
    // All stores come last, because byte stores may alias anything and so would delay later loads.
    WEFT_UNROLL
    for (int part = 0; part < parts; ++part) {
      const int64_t col = at.first + part * at.step;
      if (out_rows) write_rows(patches[part], real, out_rows.at(row, col));
      if (out_columns) write_transposed(patches[part], out_columns.at(col, transposed_col));
    }
  }

  WEFT_INLINE void write_rows(const Patch& patch, int count, uint8_t* to) const {
    WEFT_UNROLL
    for (int i = 0; i < patch_edge; ++i) {
      if (i < count) patch[i].store(to + i * out_rows.stride);
    }
  }

  WEFT_INLINE void write_transposed(const Patch& patch, uint8_t* to) const {
    WEFT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto word = [&](int i) { return half == 0 ? patch[i].left : patch[i].right; };
      const ByteSquare top = ByteSquare{{word(0), word(1), word(2), word(3)}}.transposed();
      const ByteSquare bottom = ByteSquare{{word(4), word(5), word(6), word(7)}}.transposed();
      WEFT_UNROLL
      for (int i = 0; i < 4; ++i) {
        CastBytes{top.rows[i], bottom.rows[i]}.store(to + (4 * half + i) * out_columns.stride);
      }
    }
  }
};

}  // namespace weft::portable
