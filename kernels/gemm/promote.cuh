// Block scaling: sums += partial * token scale * weight scale, for one wave and one scale block of K.

DEVICE u32 first_scale_byte() { return 4 * (first_p_row(0) + threadIdx.x % 32 / 4); }

// With tokens along P, a lane needs few scales. They are read ahead, so that the stage can be handed back as soon as the
// product ends.
struct RowScaling {
  float factors[2][HALVES][TILE_SCALES];
  int offset;  // Of the tile within its first scale block.

  RowScaling() = default;
  DEVICE RowScaling(const Scales& scales, const Tile& tile, int wave, u32 skew, u32 lane_bytes = first_scale_byte())
      : offset(tile.column % SCALE_SPAN) {
    UNROLL for (int row = 0; row < 2; row++) {
      const float token = *(const float*)((const u8*)(scales.token + skew + 64 * WARPGROUPS * wave + 8 * row) + lane_bytes);
      UNROLL for (int half = 0; half < HALVES; half++)
        UNROLL for (int i = 0; i < TILE_SCALES; i++) factors[row][half][i] = token * scales.weight[half][i];
    }
  }

  // `partial` holds the sums from `first` on.
  template <int COUNT, int SIZE>
  DEVICE void add(float (&sums)[SUMS], const float (&partial)[SIZE], int first = 0) const {
    UNROLL for (int i = first; i < first + COUNT; i++) {
      const int column = i / 8 * 16 % TILE_COLUMNS / ALIKE * ALIKE, block = column / SCALE_SPAN;
      const auto& own = factors[i / 2 % 2][i / 8 * 16 / TILE_COLUMNS];
      const bool next = TILES_STRADDLE && column % SCALE_SPAN && offset + column % SCALE_SPAN >= SCALE_SPAN;
      sums[i] += partial[i - first] * (next ? own[block + TILES_STRADDLE] : own[block]);
    }
  }
};

// With tokens along Q, a warp has one weight scale and reads the tokens' as it goes.
struct ColumnScaling {
  const float2* tokens;
  float weight;

  ColumnScaling() = default;
  DEVICE ColumnScaling(const Scales& scales, const Tile& tile, int wave, u32, u32 = 0) {
    const int row = first_p_row(wave);
    tokens = (const float2*)scales.token + threadIdx.x % 4;
    weight = scales.weight[row / TILE_COLUMNS][(tile.column % SCALE_SPAN + row % TILE_COLUMNS) / SCALE_SPAN];
  }

  template <int COUNT>
  DEVICE void add(float (&sums)[SUMS], const float (&partial)[SUMS], int = 0) const {
    UNROLL for (int j = 0; j < COUNT / 4; j++) {
      const float2 token = tokens[4 * j];
      UNROLL for (int e = 0; e < 4; e++) sums[4 * j + e] += partial[4 * j + e] * (weight * (e % 2 ? token.y : token.x));
    }
  }
};

#if SWAP
typedef ColumnScaling Scaling;
#else
typedef RowScaling Scaling;
#endif
