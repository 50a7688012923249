// out += x · W and x · Wᵀ where each matrix has only a few rows to multiply, as in generation.
//
// Reading the weights takes all the time. The tensor-core kernel has a block for each 128 outputs, which leaves most of
// the GPU idle; here a block has 8 or 64 outputs. Neighbouring lanes always read neighbouring parts of a stored row.
#include "weights.cuh"

constexpr int ROWS = 4;
constexpr int WARPS = THREADS / WARP;
// A block's outputs in x · W.
constexpr int OUTPUTS = THREADS / ROWS;
// A thread reads this many values of a stored row at once. They share a scale.
constexpr int RUN = 8;

// A run in bf16.
struct Run {
    u32 pairs[RUN / 2];

    INLINE float operator[](int i) const { return bf16_value(pairs[i / 2] >> i % 2 * 16); }

    template <class Value>
    static INLINE Run rounding(Value value) {
        Run run;
        UNROLL for (int i = 0; i < RUN; i += 2) run.pairs[i / 2] = bf16_pair(value(i), value(i + 1));
        return run;
    }
};

// WORDS words of stored bits, read as one.
template <int WORDS>
struct alignas(WORDS < 4 ? 4 * WORDS : 16) Stored {
    u32 words[WORDS];

    static INLINE Stored at(const void* address) { return *static_cast<const Stored*>(address); }
    INLINE u32 field(int bits, int i) const { return words[i * bits / 32] >> i * bits % 32 & (1 << bits) - 1; }
};

INLINE Run bf16_run(const u16* values) {
    Stored<4> bits = Stored<4>::at(values);
    return {bits.words[0], bits.words[1], bits.words[2], bits.words[3]};
}

template <Format FORMAT>
INLINE Run grouped_run(const Weights& weights, u32 stack_row, int col) {
    constexpr int BITS = FORMAT == INT8 ? 8 : 4;
    auto codes = Stored<BITS / 4>::at(weights.data + u64(stack_row) * weights.row_bytes + col * BITS / 8);
    u64 first = u64(stack_row) * weights.scale_cols;
    if constexpr (FORMAT == FP4) {
        float factor = fp8_value(weights.extra[first + col / FP4_BLOCK]) * weights.scales[stack_row];
        return Run::rounding([&](int i) { return fp4_value(codes.field(BITS, i)) * factor; });
    } else if (weights.extra) {
        auto groups = Stored<4>::at(weights.shuffled_groups(stack_row) + col);
        auto line = [&](int i) { return __float_as_uint(weights.scales[first + groups.field(16, i)]); };
        return Run::rounding([&](int i) { return Line::of(ZERO_POINT, line(i)).at(codes.field(BITS, i)); });
    } else {
        Line line = Line::of(weights.coding, __float_as_uint(weights.scales[first + col / weights.block_cols]));
        return Run::rounding([&](int i) { return line.at(codes.field(BITS, i)); });
    }
}

template <Format FORMAT>
INLINE Run weight_run(const Weights& weights, int matrix, int row, int col) {
    u64 at = weights.position(matrix, row, col);
    if constexpr (FORMAT == F32) {
        auto values = Stored<8>::at(weights.data + 4 * at);
        return Run::rounding([&](int i) { return __uint_as_float(values.words[i]); });
    } else if constexpr (FORMAT == BF16) {
        return bf16_run(reinterpret_cast<const u16*>(weights.data) + at);
    } else if constexpr (FORMAT == F16) {
        auto values = Stored<4>::at(weights.data + 2 * at);
        return Run::rounding([&](int i) { return f16_value(values.field(16, i)); });
    } else if constexpr (FORMAT == FP8) {
        auto codes = Stored<2>::at(weights.data + at);
        float scale = weights.fp8_scale(matrix, row, col);
        Run run;
        UNROLL for (int i = 0; i < RUN / 2; ++i) {
            float2 pair = fp8_pair(codes.field(16, i));
            run.pairs[i] = bf16_pair(pair.x * scale, pair.y * scale);
        }
        return run;
    } else if constexpr (FORMAT == NF4) {
        auto codes = Stored<2>::at(weights.data + nf4_byte(at));
        float scale = weights.scales[at / NF4_BLOCK];
        int shift = nf4_shift(at);
        return Run::rounding([&](int i) { return weights.nf4_levels[codes.field(8, i) >> shift & 15] * scale; });
    } else {
        return grouped_run<FORMAT>(weights, weights.stack_row(matrix, row), col);
    }
}

// A block's rows of x, and its first output. Blocks that read the same weights are adjacent in the grid, to share L2.
struct BlockWork {
    Piece piece;
    int first_output;
    const u16* inputs[ROWS];

    INLINE BlockWork(const u16* x, int depth, int width, int outputs, Groups groups, Index gather) {
        u32 row_pieces = gridDim.x / pieces(width, outputs);
        piece = groups.find<ROWS>(blockIdx.x % row_pieces);
        first_output = blockIdx.x / row_pieces * outputs;
        if (piece.rows == 0) return;
        UNROLL for (int r = 0; r < ROWS; ++r) {
            inputs[r] = x + gather(piece.first + min(r, piece.rows - 1)) * pieces(depth, RUN) * RUN;
        }
    }
};

// x · Wᵀ: a warp computes one output column.
template <Format FORMAT>
INLINE void dot_with_rows(const u16* x, const Weights& weights, Groups groups, Index gather, Output out) {
    BlockWork work(x, weights.cols, weights.rows, WARPS, groups, gather);
    int output = work.first_output + warp();
    if (work.piece.rows == 0 || output >= weights.rows) return;
    float sums[ROWS] = {};
    _Pragma("unroll 4") for (int k = lane() * RUN; k < weights.cols; k += WARP * RUN) {
        Run run = weight_run<FORMAT>(weights, work.piece.group, output, k);
        UNROLL for (int r = 0; r < ROWS; ++r) {
            if (r >= work.piece.rows) break;
            Run input = bf16_run(work.inputs[r] + k);
            UNROLL for (int i = 0; i < RUN; ++i) sums[r] += input[i] * run[i];
        }
    }
    __syncwarp();
    UNROLL for (int r = 0; r < ROWS; ++r) {
        float sum = across_lanes(sums[r], Plus());
        if (lane() == 0 && r < work.piece.rows) out.add(i64(work.piece.first + r) * weights.rows + output, sum);
    }
}

// x · W: a thread sums every SHARING-th term of a run of output columns, and the block then adds the partial sums.
template <Format FORMAT>
INLINE void sum_of_rows(const u16* x, const Weights& weights, Groups groups, Index gather, Output out) {
    constexpr int ABREAST = OUTPUTS / RUN, SHARING = THREADS / ABREAST;
    __shared__ float partial[SHARING][ROWS][OUTPUTS + 1];
    BlockWork work(x, weights.rows, weights.cols, OUTPUTS, groups, gather);
    if (work.piece.rows == 0) return;
    int sharer = threadIdx.x / ABREAST, offset = threadIdx.x % ABREAST * RUN;
    int col = min(work.first_output + offset, weights.cols - RUN);
    float sums[ROWS][RUN] = {};
    _Pragma("unroll 4") for (int k = sharer; k < weights.rows; k += SHARING) {
        Run run = weight_run<FORMAT>(weights, work.piece.group, k, col);
        UNROLL for (int r = 0; r < ROWS; ++r) {
            float input = bf16_value(work.inputs[r][k]);
            UNROLL for (int i = 0; i < RUN; ++i) sums[r][i] += input * run[i];
        }
    }
    UNROLL for (int i = 0; i < ROWS * RUN; ++i) partial[sharer][i / RUN][offset + i % RUN] = sums[i / RUN][i % RUN];
    __syncthreads();

    int row = threadIdx.x / OUTPUTS, output = threadIdx.x % OUTPUTS;
    if (row >= work.piece.rows || work.first_output + output >= weights.cols) return;
    float sum = 0.0f;
    UNROLL for (int i = 0; i < SHARING; ++i) sum += partial[i][row][output];
    out.add(i64(work.piece.first + row) * weights.cols + work.first_output + output, sum);
}

// Stored rows are a whole number of runs long. The rows of x are bf16, and are padded to whole runs.
#define FEW_ROWS(name, FORMAT)                                                                           \
    TILING(few_rows_##name##_n, THREADS, ROWS, OUTPUTS, RUN)                                             \
    TILING(few_rows_##name##_t, THREADS, ROWS, WARPS, RUN)                                               \
    KERNEL few_rows_##name##_n(const u16* x, Weights weights, Groups groups, Index gather, Output out) { \
        sum_of_rows<FORMAT>(x, weights, groups, gather, out);                                            \
    }                                                                                                    \
    KERNEL few_rows_##name##_t(const u16* x, Weights weights, Groups groups, Index gather, Output out) { \
        dot_with_rows<FORMAT>(x, weights, groups, gather, out);                                          \
    }

FEW_ROWS(f32, F32)
FEW_ROWS(bf16, BF16)
FEW_ROWS(f16, F16)
FEW_ROWS(fp8, FP8)
FEW_ROWS(nf4, NF4)
FEW_ROWS(int4, INT4)
FEW_ROWS(int8, INT8)
FEW_ROWS(nvfp4, FP4)
