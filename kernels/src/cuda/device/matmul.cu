// out += addends + x · W or x · Wᵀ on tensor cores, plain or grouped, with the weights unpacked in shared memory.
//
// A block computes 128 x 128 outputs, 32 terms at a step. Its 4 warps lie 2 x 2 and have 64 x 64 outputs each. With
// 48 KiB of shared memory, two blocks share an SM of a GB10, and one multiplies while the other unpacks or writes.
#include "epilogue.cuh"
#include "weight_stream.cuh"

// Consecutive blocks cover this many row tiles for each column tile, so that they share both operands in L2.
constexpr int BAND = 8;

using InputTile = Tile<SIDE, STEP>;

// Loads the block's rows of x, with zeros past their end.
struct InputLoader {
    static constexpr int ROWS_AT_ONCE = BLOCK / InputTile::WIDTH, TURNS = SIDE / ROWS_AT_ONCE;

    const u16* from[TURNS];
    // The block's rows, and the steps for which this thread's chunk lies inside a row.
    int rows, steps;

    INLINE InputLoader(const u16* x, int depth, Index gather, Piece piece)
        : rows(piece.rows), steps(pieces(depth - chunk() * OCTET, STEP)) {
        int stride = pieces(depth, OCTET) * OCTET;
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            from[turn] = x + gather(piece.first + min(row(turn), rows - 1)) * stride + chunk() * OCTET;
        }
    }

    static INLINE int row(int turn) { return turn * ROWS_AT_ONCE + threadIdx.x / InputTile::WIDTH; }
    static INLINE int chunk() { return threadIdx.x % InputTile::WIDTH; }
    static INLINE InputTile tile(int stage) { return {shared_chunks + stage * InputTile::CHUNKS}; }

    INLINE void fetch(u32 step, int stage) const {
        Chunk* to = tile(stage).at(row(0), chunk());
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            copy_async(to + turn * BLOCK, from[turn] + u64(step) * STEP, row(turn) < rows && step < steps);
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
INLINE void add_product(Accumulator& sums, const Part& part, Index gather) {
    int steps = pieces(part.depth<TRANSPOSED>(), STEP);
    Source source(part.weights, {sums.piece.group, sums.first_output}, shared_chunks + STAGES * InputTile::CHUNKS);
    if (Source::LEAD) source.fetch(0, 0);
    commit_copies();
    InputLoader input(part.x, part.depth<TRANSPOSED>(), gather, sums.piece);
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
}

// Each block sums `terms` parts: one, or all of them into the first part's output.
template <bool TRANSPOSED, class Source>
INLINE void matmul(const Parts& parts, int terms, int column_tiles, Groups groups, Index gather,
                   const Epilogue& epilogue) {
    u32 band_blocks = BAND * column_tiles;
    Piece piece = groups.find<SIDE>(blockIdx.x / band_blocks * BAND + blockIdx.x % BAND);
    if (piece.rows == 0) return;
    ColumnTile tile = ColumnTile::of<TRANSPOSED>(parts, blockIdx.x % band_blocks / BAND, SIDE);
    auto part = [&](int term) -> const Part& { return parts.jobs[recomputed(tile.part) + term]; };
    auto width = [&] { return part(0).template width<TRANSPOSED>(); };
    // For GLU the block computes a tile of the gate, and then the same tile of `up`.
    int halves = epilogue.kind == Epilogue::GLU ? 2 : 1;

    ROLLED for (int half = 0; half < halves; ++half) {
        Accumulator sums{piece, half * width() / 2 + tile.first_output, width()};
        ROLLED for (int term = 0; term < terms; ++term) sums.add_update(part(term).addends);
        ROLLED for (int term = 0; term < terms; ++term) add_product<TRANSPOSED, Source>(sums, part(term), gather);
        int stride = epilogue.gate_up ? 2 * width() : width();
        sums.finish(part(0).addends, part(0).out, stride, half + 1 < halves ? width() / 2 : width());
    }
    if (epilogue.kind != Epilogue::NONE) epilogue.run(part(0).out.halves(), width() / halves, piece, tile.first_output);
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
#define MATMUL(name, FORMAT, TRANSPOSED)                                                                       \
    TILING(name, BLOCK, SIDE, SIDE, OCTET, BAND,                                                               \
           sizeof(Chunk) * (STAGES * InputTile::CHUNKS + SourceOf<FORMAT, TRANSPOSED>::Type::SHARED_CHUNKS))   \
    KERNEL __launch_bounds__(BLOCK, 2) name(INDEXED Parts parts, int terms, int column_tiles, Groups groups,   \
                                            Index gather, Epilogue epilogue) {                                 \
        matmul<TRANSPOSED, SourceOf<FORMAT, TRANSPOSED>::Type>(parts, terms, column_tiles, groups, gather,     \
                                                               epilogue);                                      \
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
