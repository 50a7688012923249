// Brings a block's weights into shared memory as bf16 tiles, a step at a time.
//
// A thread loads the same places of the tile at every step, and computes their addresses only once, because index
// arithmetic takes the issue slots that the tensor cores need.
#pragma once

#include "accumulator.cuh"

constexpr int STEP = 32;
// The depth of the pipeline: one stage is multiplied while two are being loaded.
constexpr int STAGES = 3;

// SIDE output columns of one matrix, as they are stored.
template <bool TRANSPOSED>
using StepTile = Tile<TRANSPOSED ? SIDE : STEP, TRANSPOSED ? STEP : SIDE>;

struct Window {
    int matrix, first_output;
};

// A place in the tile: where it lies in the matrix at the first step, and for how many steps it stays inside.
template <bool TRANSPOSED>
struct Place {
    int row, col, steps;

    INLINE Place(const Weights& weights, Window window, int tile_row, int tile_col)
        : row(tile_row + (TRANSPOSED ? window.first_output : 0)),
          col(tile_col + (TRANSPOSED ? 0 : window.first_output)),
          steps(TRANSPOSED ? pieces(weights.cols - col, STEP) : pieces(weights.rows - row, STEP)) {
        if (row >= weights.rows || col >= weights.cols) steps = 0;
    }
};

// bf16 weights go straight to the tiles that are multiplied.
template <bool TRANSPOSED>
struct Direct {
    static constexpr int LEAD = 0, WIDTH = StepTile<TRANSPOSED>::WIDTH, TURNS = SIDE * STEP / 8 / BLOCK;
    static constexpr int SHARED_CHUNKS = STAGES * StepTile<TRANSPOSED>::CHUNKS;

    Chunk* memory;
    const u16* from[TURNS];
    int steps[TURNS];
    u32 stride;

    INLINE Direct(const Weights& weights, Window window, Chunk* memory)
        : memory(memory), stride(TRANSPOSED ? STEP : STEP * weights.cols) {
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            Place<TRANSPOSED> place(weights, window, row(turn), chunk() * 8);
            u64 at = weights.position(window.matrix, place.row, place.col);
            from[turn] = reinterpret_cast<const u16*>(weights.data) + at;
            steps[turn] = place.steps;
        }
    }

    static INLINE int row(int turn) { return turn * (BLOCK / WIDTH) + threadIdx.x / WIDTH; }
    static INLINE int chunk() { return threadIdx.x % WIDTH; }

    INLINE StepTile<TRANSPOSED> tile(int, int stage) const { return {memory + stage * StepTile<TRANSPOSED>::CHUNKS}; }

    INLINE void fetch(u32 step, int stage) const {
        Chunk* to = tile(step, stage).at(row(0), chunk());
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            copy_async(to + turn * BLOCK, from[turn] + u64(step) * stride, step < steps[turn]);
        }
    }

    INLINE void unpack(int) const {}
};

// Follows a place's scale from step to step without dividing.
struct ScaleWalk {
    u64 index;
    // Along the summed dimension: a scale block's size, the place's offset in its block, and the stride of the scales.
    u32 block, offset, stride;

    INLINE void advance() {
        offset += STEP % block;
        u32 carry = offset >= block;
        offset -= carry * block;
        index += u64(STEP / block + carry) * stride;
    }
};

constexpr int RUN = 16;

// Each level lies in a different bank of shared memory, so a warp's look-ups never conflict.
INLINE float* nf4_levels() {
    __shared__ float levels[NF4_LEVELS];
    return levels;
}

// RUN values of a stored row, which share a scale.
template <Format FORMAT, bool TRANSPOSED>
struct Run {
    // A run of NF4 is one nibble in each of 16 bytes, and one of other 4-bit codes is half of those bytes.
    static constexpr int CHUNKS = FORMAT == F32 ? 4 : FORMAT == F16 ? 2 : 1;
    static constexpr bool IS_GROUPED = FORMAT >= INT4;
    static constexpr int BITS = FORMAT == INT4 || FORMAT == FP4 ? 4 : 8 * CHUNKS;

    const Weights& weights;
    Place<TRANSPOSED> place;
    u32 first_stack_row, first_half;
    const u8* data;
    ScaleWalk walk;
    // The scales of the two steps being loaded. They are kept as raw bits, so that nothing waits for the loads yet.
    u32 scale = 0, next_scale = 0;

    INLINE Run(const Weights& weights, Window window, int tile_row, int tile_col)
        : weights(weights), place(weights, window, tile_row, tile_col),
          first_stack_row(weights.stack_row(window.matrix, place.row)) {
        u64 at = weights.position(window.matrix, place.row, place.col);
        u64 grouped_byte = u64(first_stack_row) * weights.row_bytes + place.col * BITS / 128 * sizeof(Chunk);
        data = weights.data + (IS_GROUPED ? grouped_byte : FORMAT == NF4 ? nf4_byte(at) : at * CHUNKS);
        first_half = at % NF4_BLOCK / NF4_BLOCK_BYTES;

        u64 scale_row =
            IS_GROUPED ? first_stack_row : window.matrix * weights.scale_rows + place.row / weights.block_rows;
        walk.index = FORMAT == NF4 ? at / NF4_BLOCK : scale_row * weights.scale_cols + place.col / weights.block_cols;
        walk.block = TRANSPOSED ? weights.block_cols : IS_GROUPED ? 1 : weights.block_rows;
        walk.offset = (TRANSPOSED ? place.col : place.row) % walk.block;
        walk.stride = TRANSPOSED ? 1 : weights.scale_cols;
    }

    // For NF4: the run's position at `step`, in half blocks (32 values) from the start of its first block.
    INLINE u32 halves(u32 step) const { return first_half + step * (TRANSPOSED ? 1 : weights.cols); }

    // Must be called for each step in turn. The run's chunks are stored BLOCK chunks apart.
    INLINE void fetch(u32 step, Chunk* to) {
        bool inside = step < place.steps;
        u32 stride = TRANSPOSED ? STEP * BITS / 8 : STEP * (IS_GROUPED ? weights.row_bytes : weights.cols * CHUNKS);
        const u8* from = data + (FORMAT == NF4 ? u64(halves(step) / 2) * NF4_BLOCK_BYTES : u64(step) * stride);
        UNROLL for (int i = 0; i < CHUNKS; ++i) copy_async(to + i * BLOCK, from + i * sizeof(Chunk), inside);
        if constexpr (FORMAT >= FP8) {
            u64 index = walk.index + (FORMAT == NF4 ? halves(step) / 2 : 0);
            scale = next_scale;
            next_scale = !inside ? 0 : FORMAT == FP4 ? weights.extra[index] : __float_as_uint(weights.scales[index]);
            if (FORMAT != NF4) walk.advance();
        }
    }

    // Writes the run's two halves: scaled in f32 and then rounded, as on the CPU.
    INLINE void unpack(u32 step, const Chunk* from, Chunk* first, Chunk* second) const {
        u32 words[4 * CHUNKS];
        UNROLL for (int i = 0; i < CHUNKS; ++i) {
            Chunk chunk = from[i * BLOCK];
            words[4 * i] = chunk.x, words[4 * i + 1] = chunk.y, words[4 * i + 2] = chunk.z, words[4 * i + 3] = chunk.w;
        }
        if (BITS == 4 && place.col / RUN % 2) words[0] = words[2], words[1] = words[3];
        auto code = [&](int i) { return words[i * BITS / 32] >> i * BITS % 32 & ~0u >> 32 - BITS; };
        auto store = [&](auto value) {
            auto pair = [&](int i) { return bf16_pair(value(i), value(i + 1)); };
            *first = {pair(0), pair(2), pair(4), pair(6)};
            *second = {pair(8), pair(10), pair(12), pair(14)};
        };

        u32 stack_row = first_stack_row + (TRANSPOSED ? 0 : step * STEP);
        float factor = __uint_as_float(scale);
        if constexpr (FORMAT == F32) {
            store([&](int i) { return __uint_as_float(code(i)); });
        } else if constexpr (FORMAT == F16) {
            store([&](int i) { return f16_value(code(i)); });
        } else if constexpr (FORMAT == FP8) {
            float2 pairs[RUN / 2];
            UNROLL for (int i = 0; i < RUN / 2; ++i) pairs[i] = fp8_pair(words[i / 2] >> i % 2 * 16);
            store([&](int i) { return (i % 2 ? pairs[i / 2].y : pairs[i / 2].x) * factor; });
        } else if constexpr (FORMAT == NF4) {
            // Each byte becomes the offset of its level.
            int shift = halves(step) % 2 * 4;
            UNROLL for (int i = 0; i < 4; ++i) words[i] = (words[i] >> shift & 0x0f0f0f0f) * sizeof(float);
            const u8* levels = reinterpret_cast<const u8*>(nf4_levels());
            store([&](int i) { return *reinterpret_cast<const float*>(levels + code(i)) * factor; });
        } else if constexpr (FORMAT == FP4) {
            factor = step < place.steps ? fp8_value(scale) * weights.scales[stack_row] : 0.0f;
            store([&](int i) { return fp4_value(code(i)) * factor; });
        } else if (weights.extra && step < place.steps) {
            const u16* groups = weights.shuffled_groups(stack_row) + place.col + (TRANSPOSED ? step * STEP : 0);
            const float* lines = weights.scales + u64(stack_row) * weights.scale_cols;
            store([&](int i) { return Line::of(ZERO_POINT, __float_as_uint(lines[groups[i]])).at(code(i)); });
        } else {
            Line line = Line::of(weights.coding, scale);
            store([&](int i) { return line.at(code(i)); });
        }
    }
};

// Quantized weights are prefetched one pipeline step earlier, still packed. Each thread dequantizes what it fetched, so
// no barrier is needed between the two. The packed runs and the dequantized tiles are both double-buffered.
template <Format FORMAT, bool TRANSPOSED>
struct Unpacked {
    using ThreadRun = Run<FORMAT, TRANSPOSED>;
    static constexpr int LEAD = 1, TURNS = SIDE * STEP / RUN / BLOCK, TILE = StepTile<TRANSPOSED>::CHUNKS;
    static constexpr int SHARED_CHUNKS = 2 * (TILE + TURNS * ThreadRun::CHUNKS * BLOCK);
    // Neighbouring threads take this many runs of a row. Each 8 lanes then store to 8 different bank groups.
    static constexpr int ABREAST = TRANSPOSED ? 2 : 4, ROWS = TRANSPOSED ? SIDE : STEP;

    Chunk* memory;
    ThreadRun runs[2];

    INLINE Unpacked(const Weights& weights, Window window, Chunk* memory)
        : memory(memory), runs{{weights, window, row(0), run(0) * RUN}, {weights, window, row(1), run(1) * RUN}} {
        if (FORMAT == NF4 && threadIdx.x < NF4_LEVELS) nf4_levels()[threadIdx.x] = weights.nf4_levels[threadIdx.x];
    }

    static INLINE u32 number(int turn) { return turn * BLOCK + threadIdx.x % BLOCK; }
    static INLINE int row(int turn) { return number(turn) / ABREAST % ROWS; }
    static INLINE int run(int turn) { return number(turn) / ABREAST / ROWS * ABREAST + number(turn) % ABREAST; }

    INLINE StepTile<TRANSPOSED> tile(u32 step, int = 0) const { return {memory + step % 2 * TILE}; }

    INLINE Chunk* stored(u32 step, int turn) const {
        return memory + 2 * TILE + (step % 2 * TURNS + turn) * ThreadRun::CHUNKS * BLOCK + threadIdx.x;
    }

    INLINE void fetch(u32 step, int) {
        UNROLL for (int turn = 0; turn < TURNS; ++turn) runs[turn].fetch(step, stored(step, turn));
    }

    INLINE void unpack(u32 step) const {
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            auto half = [&](int which) { return tile(step).at(row(turn), 2 * run(turn) + which); };
            runs[turn].unpack(step, stored(step, turn), half(0), half(1));
        }
    }
};
