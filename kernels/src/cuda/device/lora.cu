// LoRA's products, plain or grouped, with dropout inside. The factors are f32, and are rounded as they are read.
//
// One dimension is only the rank, so each value of the wide operand is used once. These kernels therefore skip shared
// memory, and load runs of values straight into registers. That permutes a sum's terms, but alike in both operands.
#include "dropout.cuh"
#include "tensor_core.cuh"

// A block takes this much of the rank dimension.
constexpr int RANKS = 16;
constexpr int MOST_WARPS = 16;

// Adds up the strips of the block's warps, in order, and calls `write(row, col, sum)` once for each output.
template <int COLS, class Write>
INLINE void sum_over_warps(const Strip<COLS>& strip, Write write) {
    __shared__ float partial[MOST_WARPS][16][COLS + 1];
    FOR_LANE(strip, f, i) partial[warp()][strip.row(i)][strip.col(f, i)] = strip.values[f][i];
    __syncthreads();
    ROLLED FOR_COLS(at, 16 * COLS) {
        float sum = 0.0f;
        for (int other = 0; other < blockDim.x / WARP; ++other) sum += partial[other][at / COLS][at % COLS];
        write(at / COLS, at % COLS, sum);
    }
}

// A matrix of bf16, as the product's rows see it: dropout(x)[gather].
struct Wide {
    const u16* x;
    Dropout dropout;
    Index gather;
    FIELD int width;
};

// out[rows of g] += scale · wide · factors[g]ᵀ. Rows of x are a multiple of 8 long.
struct Down {
    Wide wide;
    const float* factors;
    FIELD int rank;
    FIELD float scale;
    Output out;
};

// A block takes 16 rows, and its warps split the width. A lane reads runs of 8 from two rows of each operand.
TILING(lora_down, MOST_WARPS * WARP, 16, RANKS)
KERNEL __launch_bounds__(MOST_WARPS * WARP) lora_down(INDEXED Batch<Down, 3> batch, Groups groups) {
    constexpr int RUN = 8, TURNS = 4, STRIDE = MOST_WARPS * 4 * RUN;
    const Down& job = batch.job();
    const Dropout& dropout = job.wide.dropout;
    int rank = job.rank, width = job.wide.width;
    u32 across = pieces(rank, RANKS);
    Piece piece = groups.find<16>(batch.block() / across);
    if (piece.rows == 0) return;
    int first_rank = batch.block() % across * RANKS;
    const u16* inputs[2];
    const float* lines[2];
    u64 keys[2];
    UNROLL for (int half = 0; half < 2; ++half) {
        int offset = half * 8 + lane() / 4;
        i64 row = job.wide.gather(piece.first + min(offset, piece.rows - 1));
        inputs[half] = job.wide.x + row * width;
        keys[half] = dropout.key(row);
        lines[half] = job.factors + (i64(piece.group) * rank + min(first_rank + offset, rank - 1)) * width;
    }

    Strip<RANKS> strip;
    ROLLED for (int first = warp() * 4 * RUN; first < width; first += TURNS * STRIDE) {
        auto col = [&](int turn) { return first + turn * STRIDE + lane() % 4 * RUN; };
        // All loads come before the first use, so that their latencies overlap.
        Square left[TURNS][2] = {}, right[TURNS][2] = {};
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            UNROLL for (int half = 0; half < 2; ++half) {
                if (col(turn) >= width) continue;
                Chunk run = *reinterpret_cast<const Chunk*>(inputs[half] + col(turn));
                UNROLL for (int k = 0; k < 2; ++k) {
                    float4 four = reinterpret_cast<const float4*>(lines[half] + col(turn))[k];
                    left[turn][k].pairs[half] = k ? run.z : run.x;
                    left[turn][k].pairs[half + 2] = k ? run.w : run.y;
                    right[turn][k].pairs[2 * half] = bf16_pair(four.x, four.y);
                    right[turn][k].pairs[2 * half + 1] = bf16_pair(four.z, four.w);
                }
            }
        }
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            if (first + turn * STRIDE >= width) break;
            UNROLL for (int k = 0; k < 2; ++k) {
                u32* pairs = left[turn][k].pairs;
                if (dropout.row_keys) {
                    UNROLL for (int i = 0; i < 4; ++i) {
                        pairs[i] = dropout.mask_pair(keys[i % 2], col(turn) + 4 * k + i / 2 * 2, pairs[i]);
                    }
                }
                strip.add_product(0, left[turn][k], right[turn][k]);
            }
        }
    }
    sum_over_warps(strip, [&](int row, int col, float sum) {
        if (row >= piece.rows || first_rank + col >= rank) return;
        job.out.add(i64(piece.first + row) * rank + first_rank + col, job.scale * dropout.scale * sum);
    });
}

// A factor's gradient: out[g] += narrow[rows of g]ᵀ · wide. Rows of x are a multiple of 4 long.
struct Outer {
    Wide wide;
    const float* narrow;
    FIELD int rank;
    Output out;
};

// A block takes 32 columns, and its warps, which may be fewer than MOST_WARPS, split the rows. A lane reads runs of 4
// from four rows. Each of a run's four values goes to a different fragment.
constexpr int OUTER_COLS = 32;
TILING(lora_outer, MOST_WARPS * WARP, RANKS, OUTER_COLS)
KERNEL __launch_bounds__(MOST_WARPS * WARP) lora_outer(INDEXED Batch<Outer, 6> batch, Groups groups) {
    constexpr int RUN = 4, LANE_ROWS = 4;
    const Outer& job = batch.job();
    const Dropout& dropout = job.wide.dropout;
    int rank = job.rank, width = job.wide.width;
    u32 down = pieces(rank, RANKS), across = pieces(width, OUTER_COLS);
    int group = batch.block() / down / across;
    if (group >= groups.count) return;
    int end = groups.start(group + 1);
    int first_rank = batch.block() % down * RANKS, first_col = batch.block() / down % across * OUTER_COLS;
    int col = min(first_col + lane() / 4 * RUN, width - RUN);
    int ranks[] = {min(first_rank + lane() / 4, rank - 1), min(first_rank + lane() / 4 + 8, rank - 1)};

    struct Row {
        uint2 run;
        float weights[2];
        u64 key;
    };
    auto load = [&](int first, Row(&rows)[LANE_ROWS]) {
        UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
            int row = first + r * 4 + lane() % 4;
            rows[r] = {};
            if (row >= end) continue;
            i64 source = job.wide.gather(row);
            const float* weights = job.narrow + i64(row) * rank;
            uint2 run = *reinterpret_cast<const uint2*>(job.wide.x + source * width + col);
            rows[r] = {run, {weights[ranks[0]], weights[ranks[1]]}, dropout.row_keys ? dropout.row_keys[source] : 0};
        }
    };

    Strip<OUTER_COLS> strip;
    int start = groups.start(group) + warp() * 16, stride = blockDim.x / WARP * 16;
    // The next rows are loaded while the current ones are multiplied.
    Row next[LANE_ROWS];
    load(start, next);
    ROLLED for (int first = start; first < end; first += stride) {
        Square left;
        u32 pairs[LANE_ROWS][2];
        UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
            left.pairs[r] = bf16_pair(next[r / 2 * 2].weights[r % 2], next[r / 2 * 2 + 1].weights[r % 2]);
            pairs[r][0] = next[r].run.x, pairs[r][1] = next[r].run.y;
        }
        u64 keys[] = {next[0].key, next[1].key, next[2].key, next[3].key};
        load(first + stride, next);
        UNROLL for (int half = 0; half < 2; ++half) {
            if (dropout.row_keys) {
                UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
                    pairs[r][half] = dropout.mask_pair(keys[r] ^ dropout.module_key, col + 2 * half, pairs[r][half]);
                }
            }
            // The same column of two rows: first the pairs' low halves, then their high ones.
            auto column = [&](int r, u32 bytes) { return __byte_perm(pairs[r][half], pairs[r + 1][half], bytes); };
            Square right{column(0, 0x5410), column(2, 0x5410), column(0, 0x7632), column(2, 0x7632)};
            strip.add_product(16 * half, left, right);
        }
    }
    sum_over_warps(strip, [&](int row, int place, float sum) {
        int col = first_col + place % 8 * RUN + place / 8;
        if (first_rank + row >= rank || col >= width) return;
        job.out.add((i64(group) * rank + first_rank + row) * width + col, dropout.scale * sum);
    });
}
