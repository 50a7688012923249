// out += addends + x · W or x · Wᵀ on tensor cores, plain or grouped, with the weights unpacked in shared memory.
//
// A block computes 128 x 128 outputs, 32 terms at a step. Its 4 warps lie 2 x 2 and have 64 x 64 outputs each. With
// 48 KiB of shared memory, two blocks share an SM of a GB10, and one multiplies while the other unpacks or writes.
#include "weight_stream.cuh"

// Consecutive blocks cover this many row tiles for each column tile, so that they share both operands in L2.
constexpr int BAND = 8;

using InputTile = Tile<SIDE, STEP>;

// Loads the block's rows of x, which is bf16 and padded with zeros to whole steps.
struct InputLoader {
    static constexpr int ROWS_AT_ONCE = BLOCK / InputTile::WIDTH, TURNS = SIDE / ROWS_AT_ONCE;

    const u16* from[TURNS];
    int rows;

    INLINE InputLoader(const u16* x, int steps, Index gather, Piece piece) : rows(piece.rows) {
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            from[turn] = x + gather(piece.first + min(row(turn), rows - 1)) * steps * STEP + chunk() * 8;
        }
    }

    static INLINE int row(int turn) { return turn * ROWS_AT_ONCE + threadIdx.x / InputTile::WIDTH; }
    static INLINE int chunk() { return threadIdx.x % InputTile::WIDTH; }
    static INLINE InputTile tile(int stage) { return {shared_chunks + stage * InputTile::CHUNKS}; }

    INLINE void fetch(u32 step, int stage) const {
        Chunk* to = tile(stage).at(row(0), chunk());
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            copy_async(to + turn * BLOCK, from[turn] + u64(step) * STEP, row(turn) < rows);
        }
    }
};

// Strips past the last row are skipped: an expert's last tile is half empty on average.
template <bool TRANSPOSED>
INLINE void add_step(Accumulator& sums, InputTile x, StepTile<TRANSPOSED> weights) {
    Square left[2][STEP / 16], right[STEP / 16][WARP_COLS / 16];
    UNROLL for (int k = 0; k < STEP; k += 16) {
        left[0][k / 16] = x.left(sums.first_row(0), k);
        UNROLL for (int n = 0; n < WARP_COLS; n += 16) {
            int col = sums.first_col() + n;
            right[k / 16][n / 16] = TRANSPOSED ? weights.right_transposed(col, k) : weights.right(k, col);
        }
    }
    UNROLL for (int s = 0; s < sums.STRIPS; ++s) {
        if (sums.first_row(s) >= sums.piece.rows) break;
        UNROLL for (int k = 0; k < STEP / 16; ++k) {
            if (s + 1 < sums.STRIPS) left[(s + 1) % 2][k] = x.left(sums.first_row(s + 1), 16 * k);
            UNROLL for (int n = 0; n < WARP_COLS / 16; ++n) {
                sums.strips[s].add_product(16 * n, left[s % 2][k], right[k][n]);
            }
        }
    }
}

template <bool TRANSPOSED, class Source>
INLINE void matmul(const u16* x, const Weights& weights, Groups groups, Index gather, const Addends& addends,
                   Output out) {
    int width = TRANSPOSED ? weights.rows : weights.cols;
    int steps = pieces(TRANSPOSED ? weights.cols : weights.rows, STEP);
    u32 band_blocks = BAND * pieces(width, SIDE);
    Piece piece = groups.find<SIDE>(blockIdx.x / band_blocks * BAND + blockIdx.x % BAND);
    if (piece.rows == 0) return;
    int first_output = blockIdx.x % band_blocks / BAND * SIDE;

    Accumulator sums{piece, first_output, width};
    sums.start(addends);
    Source source(weights, {piece.group, first_output}, shared_chunks + STAGES * InputTile::CHUNKS);
    if (Source::LEAD) source.fetch(0, 0);
    commit_copies();
    InputLoader input(x, steps, gather, piece);
    // The negative steps fill the pipeline. A step's barrier also frees the buffers of the step before.
    ROLLED for (int step = -2, stage = 1, ahead = 0; step < steps; ++step) {
        await_copies<1>();
        if (step + 1 >= 0) source.unpack(step + 1);
        if (step + 2 < steps) input.fetch(step + 2, ahead);
        source.fetch(step + 2 + Source::LEAD, ahead);
        commit_copies();
        if (step >= 0) add_step<TRANSPOSED>(sums, input.tile(stage), source.tile(step, stage));
        ahead = stage, stage = stage + 1 < STAGES ? stage + 1 : 0;
    }
    await_copies<0>();
    sums.finish(addends, out);
}

template <Format FORMAT, bool TRANSPOSED>
struct SourceOf {
    using Type = Unpacked<FORMAT, TRANSPOSED>;
};

template <bool TRANSPOSED>
struct SourceOf<BF16, TRANSPOSED> {
    using Type = Direct<TRANSPOSED>;
};

// Stored rows are a whole number of runs long, and the outputs' width is even.
#define MATMUL(name, FORMAT, TRANSPOSED)                                                                     \
    TILING(name, BLOCK, SIDE, SIDE, STEP, BAND,                                                              \
           sizeof(Chunk) * (STAGES * InputTile::CHUNKS + SourceOf<FORMAT, TRANSPOSED>::Type::SHARED_CHUNKS)) \
    KERNEL __launch_bounds__(BLOCK, 2) name(const u16* x, Weights weights, Groups groups, Index gather,      \
                                            Addends addends, Output out) {                                   \
        matmul<TRANSPOSED, SourceOf<FORMAT, TRANSPOSED>::Type>(x, weights, groups, gather, addends, out);    \
    }

#define MATMULS(name, FORMAT) MATMUL(matmul_##name##_n, FORMAT, false) MATMUL(matmul_##name##_t, FORMAT, true)

MATMULS(f32, F32)
MATMULS(bf16, BF16)
MATMULS(f16, F16)
MATMULS(fp8, FP8)
MATMULS(nf4, NF4)
MATMULS(int4, INT4)
MATMULS(int8, INT8)
MATMULS(nvfp4, FP4)
