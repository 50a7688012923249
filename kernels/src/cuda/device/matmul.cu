// out += x · W and x · Wᵀ on tensor cores, plain or grouped, with the weights unpacked in shared memory.
//
// A block makes 128 x 128 outputs, 32 deep at a step. Its 8 warps lie 2 x 4 and have 64 x 32 outputs each. With
// 48 KiB of shared memory and 128 registers a thread, two blocks share an SM of a GB10, and one multiplies while
// the other unpacks or writes.
#include "tensor_core.cuh"
#include "weights.cuh"

constexpr int SIDE = 128;
constexpr int STEP = 32;
constexpr int WARP_ROWS = 64, WARP_COLS = 32;
// One stage is multiplied while two are on their way.
constexpr int STAGES = 3;
// Consecutive blocks cover this many row tiles for each column tile, so that they share both operands in L2.
constexpr int BAND = 8;

using InputTile = Tile<SIDE, STEP>;

// The stored weights that a block multiplies by: SIDE output columns of one matrix, a step at a time.
template <bool TRANSPOSED>
struct Window {
    static constexpr int ROWS = TRANSPOSED ? SIDE : STEP, COLS = TRANSPOSED ? STEP : SIDE;
    using StepTile = Tile<ROWS, COLS>;

    int matrix, first_output;

    INLINE int first_row(int step) const { return TRANSPOSED ? first_output : step * STEP; }
    INLINE int first_col(int step) const { return TRANSPOSED ? step * STEP : first_output; }
};

// bf16 weights go straight to the tiles that are multiplied.
template <bool TRANSPOSED>
struct Direct {
    using StepTile = typename Window<TRANSPOSED>::StepTile;
    static constexpr int LEAD = 0;

    const Weights& weights;
    Window<TRANSPOSED> window;
    Chunk* memory;

    INLINE StepTile tile(int step) const { return {memory + u32(step) % STAGES * StepTile::CHUNKS}; }

    INLINE void fetch(int step) const {
        int row = window.first_row(step), col = window.first_col(step);
        if (row >= weights.rows || col >= weights.cols) return;
        const u16* corner = reinterpret_cast<const u16*>(weights.data) + weights.position(window.matrix, row, col);
        tile(step).template fetch<THREADS>(corner, weights.cols, weights.rows - row, weights.cols - col);
    }

    INLINE void unpack(int) const {}
};

// Other formats arrive a step earlier, as stored. Each thread fetches a run of 16 values that share a scale, and
// later unpacks the same run, so no barrier stands between the two. There are two buffers of each kind.
template <Format FORMAT, bool TRANSPOSED>
struct Unpacked {
    using StepTile = typename Window<TRANSPOSED>::StepTile;
    static constexpr int LEAD = 1;
    static constexpr int RUN = 16;
    // Neighbouring threads take this many runs of a row. Each 8 lanes then store to 8 different bank groups.
    static constexpr int ABREAST = TRANSPOSED ? 2 : 4, ROWS = Window<TRANSPOSED>::ROWS;
    // A run of NF4 is one nibble in each of 16 bytes, and one of other 4-bit codes is half of those bytes.
    static constexpr int RUN_CHUNKS = FORMAT == F32 ? 4 : FORMAT == F16 ? 2 : 1;
    static constexpr bool IS_GROUPED = FORMAT >= INT4;

    const Weights& weights;
    Window<TRANSPOSED> window;
    Chunk* memory;
    // Those of the two runs on their way.
    float scale = 0.0f, next_scale = 0.0f;

    INLINE StepTile tile(int step) const { return {memory + (step & 1) * StepTile::CHUNKS}; }

    INLINE void fetch(int step) {
        bool inside = is_inside(step);
        u64 at = inside ? position(step) : 0;
        const u8* run = weights.data + (FORMAT == NF4 ? nf4_byte(at) : at * RUN_CHUNKS);
        if constexpr (IS_GROUPED) {
            int byte = FORMAT == INT8 ? col(step) : col(step) / (2 * RUN) * RUN;
            run = weights.data + (inside ? u64(stack_row(step)) * weights.row_bytes + byte : 0);
        }
        UNROLL for (int i = 0; i < RUN_CHUNKS; ++i) copy_async(stored(step, i), run + i * sizeof(Chunk), inside);
        scale = next_scale;
        next_scale = 0.0f;
        if (inside && FORMAT == FP8) next_scale = weights.fp8_scale(window.matrix, row(step), col(step));
        if (inside && FORMAT == NF4) next_scale = weights.scales[at / NF4_BLOCK];
        if (inside && IS_GROUPED) {
            // Only bits are kept here, so that nothing waits for them yet.
            u64 group = first_group(step) + col(step) / (FORMAT == FP4 ? FP4_BLOCK : weights.block_cols);
            next_scale = FORMAT == FP4 ? __uint_as_float(weights.extra[group]) : weights.scales[group];
        }
    }

    INLINE void unpack(int step) const {
        if constexpr (IS_GROUPED) {
            unpack_grouped(step);
        } else {
            unpack_whole_chunks(step);
        }
    }

    INLINE void unpack_grouped(int step) const {
        u32 bits = __float_as_uint(scale);
        if constexpr (FORMAT == FP4) {
            float factor = is_inside(step) ? fp8_value(bits) * weights.scales[stack_row(step)] : 0.0f;
            store_run(step, [&](u32 code, int) { return fp4_value(code) * factor; });
        } else if (weights.extra && is_inside(step)) {
            const u16* groups = weights.shuffled_groups(stack_row(step)) + col(step);
            const float* lines = weights.scales + first_group(step);
            store_run(step, [&](u32 code, int i) {
                return Line::of(ZERO_POINT, __float_as_uint(lines[groups[i]])).at(code);
            });
        } else {
            Line line = Line::of(weights.coding, bits);
            store_run(step, [&](u32 code, int) { return line.at(code); });
        }
    }

    // `value(code, i)` is the run's `i`-th. Half of a run at a time needs fewer registers.
    template <class Value>
    INLINE void store_run(int step, Value value) const {
        constexpr int BITS = FORMAT == INT8 ? 8 : 4;
        const u32* words = reinterpret_cast<const u32*>(stored(step, 0)) + (BITS == 4 ? own_run() % 2 * 2 : 0);
        ROLLED for (int half = 0; half < 2; ++half) {
            u32 pairs[4];
            UNROLL for (int i = 0; i < 4; ++i) {
                u32 codes = words[half * BITS / 4 + i * BITS / 16] >> 2 * i * BITS % 32, mask = (1 << BITS) - 1;
                int first = 8 * half + 2 * i;
                pairs[i] = bf16_pair(value(codes & mask, first), value(codes >> BITS & mask, first + 1));
            }
            *tile(step).at(own_row(), 2 * own_run() + half) = {pairs[0], pairs[1], pairs[2], pairs[3]};
        }
    }

    INLINE void unpack_whole_chunks(int step) const {
        u32 words[4 * RUN_CHUNKS], pairs[RUN / 2];
        UNROLL for (int i = 0; i < RUN_CHUNKS; ++i) {
            Chunk chunk = *stored(step, i);
            words[4 * i] = chunk.x, words[4 * i + 1] = chunk.y, words[4 * i + 2] = chunk.z, words[4 * i + 3] = chunk.w;
        }
        UNROLL for (int i = 0; i < RUN / 2; ++i) pairs[i] = decode_pair(words, i, step);
        *tile(step).at(own_row(), 2 * own_run()) = {pairs[0], pairs[1], pairs[2], pairs[3]};
        *tile(step).at(own_row(), 2 * own_run() + 1) = {pairs[4], pairs[5], pairs[6], pairs[7]};
    }

    // Each level has a bank of its own, so a warp's look-ups never conflict.
    static INLINE float* nf4_levels() {
        __shared__ float levels[NF4_LEVELS];
        return levels;
    }

    static INLINE int own_row() { return threadIdx.x / ABREAST % ROWS; }
    static INLINE int own_run() { return threadIdx.x / ABREAST / ROWS * ABREAST + threadIdx.x % ABREAST; }

    INLINE int row(int step) const { return window.first_row(step) + own_row(); }
    INLINE int col(int step) const { return window.first_col(step) + own_run() * RUN; }
    INLINE u64 position(int step) const { return weights.position(window.matrix, row(step), col(step)); }
    INLINE bool is_inside(int step) const { return row(step) < weights.rows && col(step) < weights.cols; }
    INLINE u32 stack_row(int step) const { return weights.stack_row(window.matrix, row(step)); }
    INLINE u64 first_group(int step) const { return u64(stack_row(step)) * weights.scale_cols; }

    INLINE Chunk* stored(int step, int i) const {
        return memory + 2 * StepTile::CHUNKS + ((step & 1) * RUN_CHUNKS + i) * THREADS + threadIdx.x;
    }

    // The run's values 2 i and 2 i + 1: scaled in f32 and then rounded, as on the CPU.
    INLINE u32 decode_pair(const u32* words, int i, int step) const {
        if constexpr (FORMAT == F32) {
            return bf16_pair(__uint_as_float(words[2 * i]), __uint_as_float(words[2 * i + 1]));
        } else if constexpr (FORMAT == F16) {
            return bf16_pair(f16_value(words[i]), f16_value(words[i] >> 16));
        } else if constexpr (FORMAT == NF4) {
            u32 codes = words[i / 2] >> nf4_shift(position(step)) >> (i % 2 * 16);
            return bf16_pair(nf4_levels()[codes & 15] * scale, nf4_levels()[codes >> 8 & 15] * scale);
        } else {
            u16 codes = words[i / 2] >> (i % 2 * 16);
#if __CUDA_ARCH__ >= 890
            u32 halves;
            asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
            return bf16_pair(f16_value(halves) * scale, f16_value(halves >> 16) * scale);
#else
            return bf16_pair(fp8_value(codes) * scale, fp8_value(codes >> 8) * scale);
#endif
        }
    }
};

// The block's rows of x, which is bf16 and padded with zeros to whole steps. A thread fetches from two of them.
struct Input {
    static constexpr int ROWS_AT_ONCE = THREADS / InputTile::WIDTH, TURNS = SIDE / ROWS_AT_ONCE;

    const u16* from[TURNS];
    int rows;

    INLINE Input(const u16* x, int steps, Index gather, Piece piece) : rows(piece.rows) {
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            from[turn] = x + gather(piece.first + min(row(turn), rows - 1)) * steps * STEP + chunk() * 8;
        }
    }

    static INLINE int row(int turn) { return turn * ROWS_AT_ONCE + threadIdx.x / InputTile::WIDTH; }
    static INLINE int chunk() { return threadIdx.x % InputTile::WIDTH; }
    static INLINE InputTile tile(int step) { return {shared_chunks + u32(step) % STAGES * InputTile::CHUNKS}; }

    INLINE void fetch(int step) const {
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            copy_async(tile(step).at(row(turn), chunk()), from[turn] + step * STEP, row(turn) < rows);
        }
    }
};

// One warp's outputs.
struct Product {
    static constexpr int STRIPS = WARP_ROWS / 16;

    Strip<WARP_COLS> strips[STRIPS];

    // Warps w and w + 4 share a tensor core, and so each core has the same work in a tile that is partly empty.
    static INLINE int first_row() { return warp() / 4 * WARP_ROWS; }
    static INLINE int first_col() { return warp() % 4 * WARP_COLS; }

    // Strips past the last of `rows` are skipped: an expert's last tile is half empty on average.
    template <bool TRANSPOSED, class StepTile>
    INLINE void add_step(InputTile x, StepTile weights, int rows) {
        Square right[STEP / 16][WARP_COLS / 16];
        UNROLL for (int k = 0; k < STEP; k += 16) {
            UNROLL for (int n = 0; n < WARP_COLS; n += 16) {
                int col = first_col() + n;
                right[k / 16][n / 16] = TRANSPOSED ? weights.right_transposed(col, k) : weights.right(k, col);
            }
        }
        UNROLL for (int s = 0; s < STRIPS; ++s) {
            if (first_row() + s * 16 >= rows) break;
            UNROLL for (int k = 0; k < STEP; k += 16) {
                Square left = x.left(first_row() + s * 16, k);
                UNROLL for (int n = 0; n < WARP_COLS; n += 16) strips[s].add_product(n, left, right[k / 16][n / 16]);
            }
        }
    }
};

template <bool TRANSPOSED, class Source>
INLINE void matmul(const u16* x, const Weights& weights, Groups groups, Index gather, Sum out) {
    int width = TRANSPOSED ? weights.rows : weights.cols;
    int steps = pieces(TRANSPOSED ? weights.cols : weights.rows, STEP);
    u32 band_blocks = BAND * pieces(width, SIDE);
    Piece piece = groups.find<SIDE>(blockIdx.x / band_blocks * BAND + blockIdx.x % BAND);
    if (piece.rows == 0) return;
    int first_output = blockIdx.x % band_blocks / BAND * SIDE;

    Input input(x, steps, gather, piece);
    Source source{weights, {piece.group, first_output}, shared_chunks + STAGES * InputTile::CHUNKS};
    Product product;
    // The negative steps fill the pipeline. A step's barrier also frees the buffers of the step before.
    ROLLED for (int step = -2 - Source::LEAD; step < steps; ++step) {
        await_copies<1>();
        if (step + 1 >= 0 && step + 1 < steps) source.unpack(step + 1);
        if (step + 2 >= 0 && step + 2 < steps) input.fetch(step + 2);
        source.fetch(step + 2 + Source::LEAD);
        commit_copies();
        if (step >= 0) product.add_step<TRANSPOSED>(input.tile(step), source.tile(step), piece.rows);
    }
    await_copies<0>();

    int col = first_output + Product::first_col();
    UNROLL for (int s = 0; s < Product::STRIPS; ++s) {
        int row = Product::first_row() + s * 16;
        if (row >= piece.rows) break;
        product.strips[s].add_to(out, i64(piece.first + row) * width + col, width, piece.rows - row, width - col);
    }
}

template <Format FORMAT, bool TRANSPOSED>
INLINE void matmul_in(const u16* x, const Weights& weights, Groups groups, Index gather, Sum out) {
    using Source = Unpacked<FORMAT, TRANSPOSED>;
    if constexpr (FORMAT == NF4) {
        if (threadIdx.x < NF4_LEVELS) Source::nf4_levels()[threadIdx.x] = weights.nf4_levels[threadIdx.x];
    }
    if constexpr (FORMAT == BF16) {
        matmul<TRANSPOSED, Direct<TRANSPOSED>>(x, weights, groups, gather, out);
    } else {
        matmul<TRANSPOSED, Source>(x, weights, groups, gather, out);
    }
}

// Stored rows are a whole number of runs long, and the outputs' width is even.
#define MATMUL(name, FORMAT, TRANSPOSED)                                                                   \
    KERNEL __launch_bounds__(THREADS, 2) name(const u16* x, Weights weights, Groups groups, Index gather, \
                                              Sum out) {                                                   \
        matmul_in<FORMAT, TRANSPOSED>(x, weights, groups, gather, out);                                    \
    }

MATMUL(matmul_f32_n, F32, false)
MATMUL(matmul_f32_t, F32, true)
MATMUL(matmul_bf16_n, BF16, false)
MATMUL(matmul_bf16_t, BF16, true)
MATMUL(matmul_f16_n, F16, false)
MATMUL(matmul_f16_t, F16, true)
MATMUL(matmul_fp8_n, FP8, false)
MATMUL(matmul_fp8_t, FP8, true)
MATMUL(matmul_nf4_n, NF4, false)
MATMUL(matmul_nf4_t, NF4, true)
MATMUL(matmul_int4_n, INT4, false)
MATMUL(matmul_int4_t, INT4, true)
MATMUL(matmul_int8_n, INT8, false)
MATMUL(matmul_int8_t, INT8, true)
MATMUL(matmul_nvfp4_n, FP4, false)
MATMUL(matmul_nvfp4_t, FP4, true)
