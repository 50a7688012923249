// Asynchronous copies, bf16 tiles in shared memory, and their products on tensor cores.
//
// A warp's product is made of 16 x 8 fragments of four floats a lane. Lane l has columns 2 (l % 4) and the next,
// in row l / 4 (floats 0 and 1) and in row l / 4 + 8 (floats 2 and 3).
#pragma once

#include "common.cuh"

// The unit of copies and of ldmatrix's rows: 16 bytes, or 8 bf16 values.
using Chunk = uint4;

extern __shared__ __align__(128) Chunk shared_chunks[];

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts to copy a chunk, or zeros where it is not `wanted`. L2 fetches the whole line for the copies that follow.
INLINE void copy_async(Chunk* to, const void* from, bool wanted) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0)
                 : "memory");
}

INLINE void copy_async(float* to, const float* from, bool wanted) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(wanted ? 4 : 0)
                 : "memory");
}

// Ends a batch of this thread's asynchronous copies. The batch may be empty.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the latest PENDING batches of every thread have arrived.
template <int PENDING>
INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
    __syncthreads();
}

// A 16 x 16 operand in a warp's registers.
struct Square {
    u32 pairs[4];
};

// ROWS x COLS bf16 values in shared memory.
//
// ldmatrix reads one chunk from each of 8 consecutive rows, and these must fall in the 8 different sixteen-byte
// bank groups. So a width that is a power of two has each row's chunks swizzled, and any other is padded to be odd.
template <int ROWS, int COLS>
struct Tile {
    static constexpr int WIDTH = COLS / 8;
    static constexpr bool PERMUTED = WIDTH >= 4 && (WIDTH & (WIDTH - 1)) == 0;
    static constexpr int PITCH = PERMUTED ? WIDTH : WIDTH | 1;
    static constexpr int CHUNKS = ROWS * PITCH;

    Chunk* chunks;

    INLINE Chunk* end() const { return chunks + CHUNKS; }

    INLINE Chunk* at(int row, int chunk) const {
        int swizzle = !PERMUTED ? 0 : WIDTH == 4 ? row >> 1 & 3 : row & 7;
        return chunks + row * PITCH + (chunk ^ swizzle);
    }

    // Starts to copy `rows` x `cols` values, whose rows lie `stride` apart, with zeros around them.
    template <int BLOCK>
    INLINE void fetch(const u16* from, i64 stride, int rows, int cols = COLS) const {
        UNROLL for (int base = 0; base < ROWS * WIDTH; base += BLOCK) {
            u32 index = base + threadIdx.x % BLOCK;
            int row = index / WIDTH, chunk = index % WIDTH;
            bool inside = row < rows && chunk * 8 < cols;
            if (row < ROWS) copy_async(at(row, chunk), inside ? from + row * stride + chunk * 8 : from, inside);
        }
    }

    // The square at (row, col), as the left operand.
    INLINE Square left(int row, int col) const { return load<false>(row, col, lane() % 16, lane() / 16); }

    // The square at (row, col), as the right operand.
    INLINE Square right(int row, int col) const { return load<true>(row, col, lane() % 16, lane() / 16); }

    // The transpose of the square at (row, col), as the right operand.
    INLINE Square right_transposed(int row, int col) const {
        return load<false>(row, col, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2);
    }

private:
    // Lanes 8 i to 8 i + 7 name the chunks of the square's 8 x 8 matrix that goes to register i.
    template <bool TRANSPOSE>
    INLINE Square load(int row, int col, int lane_row, int lane_chunk) const {
        // The permutation repeats every 8 rows and 64 columns. Using that lets many squares share one address register.
        u32 address = shared_address(at(lane_row, col % 64 / 8 + lane_chunk) + row * PITCH + col / 64 * 8);
        Square square;
        u32* p = square.pairs;
        if constexpr (TRANSPOSE) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
                         : "r"(address)
                         : "memory");
        } else {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
                         : "r"(address)
                         : "memory");
        }
        return square;
    }
};

// 16 rows of a warp's product, COLS wide.
template <int COLS>
struct Strip {
    static constexpr int FRAGMENTS = COLS / 8;

    float values[FRAGMENTS][4] = {};

    // Where this lane's values[fragment][i] lies.
    static INLINE int row(int i) { return lane() / 4 + i / 2 * 8; }
    static INLINE int col(int fragment, int i) { return fragment * 8 + lane() % 4 * 2 + i % 2; }

    // Adds `left · right` to the 16 columns from `first`.
    INLINE void add_product(int first, const Square& left, const Square& right) {
        const u32 *a = left.pairs, *b = right.pairs;
        UNROLL for (int half = 0; half < 2; ++half) {
            float* c = values[first / 8 + half];
            asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                         "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                         : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]));
        }
    }

    // The 16 columns from `first`, rounded, as the left operand: its layout is that of two fragments.
    INLINE Square left(int first) const {
        const float *a = values[first / 8], *b = values[first / 8 + 1];
        return {bf16_pair(a[0], a[1]), bf16_pair(a[2], a[3]), bf16_pair(b[0], b[1]), bf16_pair(b[2], b[3])};
    }

    // Adds `rows` x `cols` values, whose rows lie `stride` apart. Pairs are aligned.
    INLINE void add(const float* terms, i64 stride, int rows, int cols) {
        UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
            UNROLL for (int i = 0; i < 4; i += 2) {
                bool inside = row(i) < rows && col(f, i) < cols;
                float2 pair = inside ? *reinterpret_cast<const float2*>(terms + row(i) * stride + col(f, i)) : float2{};
                values[f][i] += pair.x, values[f][i + 1] += pair.y;
            }
        }
    }

    // Adds the first `rows` x `cols` values to `out`, from `corner` on. Pairs are aligned: `corner`, `stride` and
    // `cols` are even. All of a row's loads come before its stores, so that their latencies overlap.
    INLINE void add_to(Output out, i64 corner, i64 stride, int rows, int cols) const {
        UNROLL for (int i = 0; i < 4; i += 2) {
            i64 first = corner + row(i) * stride + col(0, 0);
            int reach = row(i) < rows ? cols - col(0, 0) : 0;
            if (out.in_bf16) {
                add_row(reinterpret_cast<u32*>(out.halves() + first), out.blank, i, reach);
            } else {
                add_row(reinterpret_cast<float2*>(out.values + first), out.blank, i, reach);
            }
        }
    }

private:
    static INLINE float2 plus(float2 pair, float first, float second) { return {pair.x + first, pair.y + second}; }

    static INLINE u32 plus(u32 pair, float first, float second) {
        return bf16_pair(bf16_value(pair) + first, bf16_value(pair >> 16) + second);
    }

    // Adds this lane's values i and i + 1 of each fragment that starts within `reach` columns.
    template <class Pair>
    INLINE void add_row(Pair* pairs, bool blank, int i, int reach) const {
        Pair before[FRAGMENTS] = {};
        if (!blank) {
            UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
                if (f * 8 < reach) before[f] = pairs[f * 4];
            }
        }
        UNROLL for (int f = 0; f < FRAGMENTS; ++f) {
            if (f * 8 < reach) pairs[f * 4] = plus(before[f], values[f][i], values[f][i + 1]);
        }
    }
};

// Loops over this lane's values of a strip, values[f][i]. A lane has values in two rows, and i / 2 says which.
#define FOR_LANE(strip, f, i) \
    UNROLL for (int f = 0; f < strip.FRAGMENTS; ++f) UNROLL for (int i = 0; i < 4; ++i)
