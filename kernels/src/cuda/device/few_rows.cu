// out += addends + x · W or x · Wᵀ, where each matrix has only a few rows to multiply, as in generation.
//
// Reading the weights takes all the time. The tensor-core kernel has a block for each 128 outputs, which leaves most of
// the GPU idle; here a block has 8 or 64 outputs. Neighbouring lanes always read neighbouring parts of a stored row.
#include "product.cuh"

constexpr int ROWS = 4;
constexpr int WARPS = THREADS / WARP;
// A block's outputs in x · W.
constexpr int OUTPUTS = THREADS / ROWS;
// A thread reads this many values of a stored row at once. They share a scale.
constexpr int RUN = OCTET;

// WORDS words of stored bits, read as one.
template <int WORDS>
struct alignas(WORDS < 4 ? 4 * WORDS : 16) Stored {
    u32 words[WORDS];

    static INLINE Stored at(const void* address) { return *static_cast<const Stored*>(address); }
    INLINE u32 field(int bits, int i) const { return words[i * bits / 32] >> i * bits % 32 & (1 << bits) - 1; }
};

template <Format FORMAT>
INLINE Octet grouped_run(const Weights& weights, u32 stack_row, int col) {
    constexpr int BITS = FORMAT == INT8 ? 8 : 4;
    auto codes = Stored<BITS / 4>::at(weights.data + u64(stack_row) * weights.row_bytes + col * BITS / 8);
    u64 first = u64(stack_row) * weights.scale_cols;
    if constexpr (FORMAT == FP4) {
        float factor = fp8_value(weights.extra[first + col / FP4_BLOCK]) * weights.scales[stack_row];
        return Octet::rounding([&](int i) { return fp4_value(codes.field(BITS, i)) * factor; });
    } else if (weights.extra) {
        auto groups = Stored<4>::at(weights.shuffled_groups(stack_row) + col);
        auto line = [&](int i) { return __float_as_uint(weights.scales[first + groups.field(16, i)]); };
        return Octet::rounding([&](int i) { return Line::of(ZERO_POINT, line(i)).at(codes.field(BITS, i)); });
    } else {
        Line line = Line::of(weights.coding, __float_as_uint(weights.scales[first + col / weights.block_cols]));
        return Octet::rounding([&](int i) { return line.at(codes.field(BITS, i)); });
    }
}

template <Format FORMAT>
INLINE Octet weight_run(const Weights& weights, int matrix, int row, int col) {
    u64 at = weights.position(matrix, row, col);
    if constexpr (FORMAT == F32) {
        auto values = Stored<8>::at(weights.data + 4 * at);
        return Octet::rounding([&](int i) { return __uint_as_float(values.words[i]); });
    } else if constexpr (FORMAT == BF16) {
        return Octet::at(reinterpret_cast<const u16*>(weights.data) + at);
    } else if constexpr (FORMAT == F16) {
        auto values = Stored<4>::at(weights.data + 2 * at);
        return Octet::rounding([&](int i) { return f16_value(values.field(16, i)); });
    } else if constexpr (FORMAT == FP8) {
        auto codes = Stored<2>::at(weights.data + at);
        float scale = weights.fp8_scale(matrix, row, col);
        Octet run;
        UNROLL for (int i = 0; i < RUN / 2; ++i) {
            float2 pair = fp8_pair(codes.field(16, i));
            run.pairs[i] = bf16_pair(pair.x * scale, pair.y * scale);
        }
        return run;
    } else if constexpr (FORMAT == NF4) {
        auto codes = Stored<2>::at(weights.data + nf4_byte(at));
        float scale = weights.scales[at / NF4_BLOCK];
        int shift = nf4_shift(at);
        return Octet::rounding([&](int i) { return weights.nf4_levels[codes.field(8, i) >> shift & 15] * scale; });
    } else {
        return grouped_run<FORMAT>(weights, weights.stack_row(matrix, row), col);
    }
}

// A block's rows of x, and its outputs.
template <bool TRANSPOSED>
struct BlockWork {
    Piece piece;
    ColumnTile tile;
    const Part& part;
    const u16* inputs[ROWS];

    // Neighbouring blocks read the same weights, to share L2. Experts have few rows each, so there they read
    // neighbouring parts of the same stored rows.
    static INLINE u32 row_pieces(int column_tiles) { return gridDim.x / column_tiles; }

    INLINE BlockWork(const Parts& parts, int column_tiles, Groups groups, Index gather)
        : piece(groups.find<ROWS>(groups.offsets ? blockIdx.x / column_tiles : blockIdx.x % row_pieces(column_tiles))),
          tile(ColumnTile::of<TRANSPOSED>(
              parts, groups.offsets ? blockIdx.x % column_tiles : blockIdx.x / row_pieces(column_tiles),
              TRANSPOSED ? WARPS : OUTPUTS)),
          part(parts.jobs[tile.part]) {
        if (piece.rows == 0) return;
        int stride = pieces(part.depth<TRANSPOSED>(), RUN) * RUN;
        UNROLL for (int r = 0; r < ROWS; ++r) {
            inputs[r] = part.x + gather(piece.first + min(r, piece.rows - 1)) * stride;
        }
    }

    // Adds one output's `sum` and addends. LoRA's factors are rounded as tensor cores would round them.
    INLINE void finish(int block_row, int col, float sum) const {
        const Addends& addends = part.addends;
        int width = part.width<TRANSPOSED>();
        i64 row = piece.first + block_row;
        if (addends.narrow && addends.dropout.keeps(addends.dropout.key(row), col)) {
            const float* factor = addends.factors + i64(piece.group) * addends.rank * width + col;
            float update = 0.0f;
            _Pragma("unroll 8") for (int k = 0; k < addends.rank; ++k) {
                update += rounded_to_bf16(addends.narrow[row * addends.rank + k]) * rounded_to_bf16(factor[k * width]);
            }
            sum += update * addends.dropout.scale;
        }
        if (addends.bias) sum += addends.bias[col];
        if (addends.residual) sum += addends.residual[row * width + col];
        part.out.add(row * width + col, sum);
    }
};

// x · Wᵀ: a warp computes one output column.
template <Format FORMAT>
INLINE void dot_with_rows(const BlockWork<true>& work) {
    const Weights& weights = work.part.weights;
    int output = work.tile.first_output + warp();
    if (work.piece.rows == 0 || output >= weights.rows) return;
    float sums[ROWS] = {};
    _Pragma("unroll 4") for (int k = lane() * RUN; k < weights.cols; k += WARP * RUN) {
        Octet run = weight_run<FORMAT>(weights, work.piece.group, output, k);
        UNROLL for (int r = 0; r < ROWS; ++r) {
            if (r >= work.piece.rows) break;
            Octet input = Octet::at(work.inputs[r] + k);
            UNROLL for (int i = 0; i < RUN; ++i) sums[r] += input[i] * run[i];
        }
    }
    __syncwarp();
    float of_lane = 0.0f;
    UNROLL for (int r = 0; r < ROWS; ++r) {
        float sum = across_lanes(sums[r], Plus());
        if (lane() == r) of_lane = sum;
    }
    if (lane() < work.piece.rows) work.finish(lane(), output, of_lane);
}

// x · W: a thread sums every SHARING-th term of a run of output columns, and the block then adds the partial sums.
template <Format FORMAT>
INLINE void sum_of_rows(const BlockWork<false>& work) {
    constexpr int ABREAST = OUTPUTS / RUN, SHARING = THREADS / ABREAST;
    __shared__ float partial[SHARING][ROWS][OUTPUTS + 1];
    const Weights& weights = work.part.weights;
    if (work.piece.rows == 0) return;
    int sharer = threadIdx.x / ABREAST, offset = threadIdx.x % ABREAST * RUN;
    int col = min(work.tile.first_output + offset, weights.cols - RUN);
    float sums[ROWS][RUN] = {};
    _Pragma("unroll 4") for (int k = sharer; k < weights.rows; k += SHARING) {
        Octet run = weight_run<FORMAT>(weights, work.piece.group, k, col);
        UNROLL for (int r = 0; r < ROWS; ++r) {
            float input = bf16_value(work.inputs[r][k]);
            UNROLL for (int i = 0; i < RUN; ++i) sums[r][i] += input * run[i];
        }
    }
    UNROLL for (int i = 0; i < ROWS * RUN; ++i) partial[sharer][i / RUN][offset + i % RUN] = sums[i / RUN][i % RUN];
    __syncthreads();

    int row = threadIdx.x / OUTPUTS, output = threadIdx.x % OUTPUTS;
    if (row >= work.piece.rows || work.tile.first_output + output >= weights.cols) return;
    float sum = 0.0f;
    UNROLL for (int i = 0; i < SHARING; ++i) sum += partial[i][row][output];
    work.finish(row, work.tile.first_output + output, sum);
}

// Stored rows are a whole number of runs long.
#define FEW_ROWS(name, FORMAT)                                                                       \
    TILING(few_rows_##name##_n, THREADS, ROWS, OUTPUTS, RUN)                                         \
    TILING(few_rows_##name##_t, THREADS, ROWS, WARPS, RUN)                                           \
    KERNEL few_rows_##name##_n(INDEXED Parts parts, int column_tiles, Groups groups, Index gather) { \
        sum_of_rows<FORMAT>({parts, column_tiles, groups, gather});                                  \
    }                                                                                                \
    KERNEL few_rows_##name##_t(INDEXED Parts parts, int column_tiles, Groups groups, Index gather) { \
        dot_with_rows<FORMAT>({parts, column_tiles, groups, gather});                                \
    }

FEW_ROWS(f32, F32)
FEW_ROWS(bf16, BF16)
FEW_ROWS(f16, F16)
FEW_ROWS(fp8, FP8)
FEW_ROWS(nf4, NF4)
FEW_ROWS(int4, INT4)
FEW_ROWS(int8, INT8)
FEW_ROWS(nvfp4, FP4)
