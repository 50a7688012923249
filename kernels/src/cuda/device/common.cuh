// What every kernel shares: its argument types, the division of work, and sums in a fixed order.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
// Prevents unrolling. The compiler would otherwise unroll a loop of unknown length four times.
#define ROLLED _Pragma("unroll 1")
// The host encodes each field of an argument in eight bytes.
#define FIELD alignas(8)
// A parameter that is indexed at run time. Without this, each thread would copy it to local memory.
#define INDEXED const __grid_constant__

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;
// Threads in a block, unless the kernel's TILING says otherwise.
constexpr int THREADS = 256;

// How a kernel divides its work. The host reads this from the module, so a tile can change without a change in Rust.
struct Tiling {
    int threads;
    // The outputs of one block.
    int rows, cols;
    // The host pads input rows to a multiple of `depth`, and the grid to a multiple of `band` row tiles.
    int depth = 1, band = 1;
    int shared_bytes = 0;
};
#define TILING(kernel, ...)                           \
    extern "C" {                                      \
    __constant__ Tiling kernel##_tiling{__VA_ARGS__}; \
    }

#define INFINITE __int_as_float(0x7f800000)
// The start of a running maximum. Unlike minus infinity, it can be subtracted from itself.
constexpr float LOWEST = -0x1.fffffep127f;

INLINE int lane() { return threadIdx.x % WARP; }
INLINE int warp() { return threadIdx.x / WARP; }
INLINE int pieces(int length, int piece) { return (length + piece - 1) / piece; }

// Maps floats to integers that sort as IEEE's totalOrder does, so that even among NaNs exactly k are the k largest.
INLINE int total_order(float value) {
    int bits = __float_as_int(value);
    return bits < 0 ? bits ^ 0x7fffffff : bits;
}

// Rounds two floats to bf16 and packs them, with `first` in the low 16 bits.
INLINE u32 bf16_pair(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

INLINE float rounded_to_bf16(float value) { return __uint_as_float(bf16_pair(0.0f, value)); }
INLINE float bf16_value(u32 bits) { return __uint_as_float(bits << 16); }

// Four consecutive values. Moving them as one keeps enough bytes in flight to fill the memory's bandwidth.
constexpr int QUAD = 4;

struct Quad {
    float values[QUAD] = {};

    INLINE float operator[](int i) const { return values[i]; }

    template <class Value>
    static INLINE Quad of(Value value) {
        return {value(0), value(1), value(2), value(3)};
    }
};

// A quad whose `i`-th value is `value`.
#define QUAD_OF(i, value) Quad::of([&](int i) { return value; })

INLINE Quad times(Quad a, Quad b) { return QUAD_OF(i, a[i] * b[i]); }
INLINE float dot(Quad a, Quad b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]; }

template <class Vector>
INLINE bool is_aligned(const void* pointer) {
    return reinterpret_cast<u64>(pointer) % sizeof(Vector) == 0;
}

// An input that is stored in f32 or in bf16. The whole grid takes the same branch, and arithmetic is f32 either way.
struct Input {
    const void* values;
    FIELD int in_bf16;

    INLINE float operator[](i64 at) const {
        return in_bf16 ? bf16_value(static_cast<const u16*>(values)[at]) : static_cast<const float*>(values)[at];
    }

    INLINE Input operator+(i64 count) const {
        return {static_cast<const u8*>(values) + count * (in_bf16 ? 2 : 4), in_bf16};
    }

    // The values from `at` on, with zeros after the first `count`.
    INLINE Quad quad(i64 at, i64 count) const {
        Input from = *this + at;
        if (count >= QUAD && in_bf16 && is_aligned<uint2>(from.values)) {
            uint2 pairs = *static_cast<const uint2*>(from.values);
            return {bf16_value(pairs.x), bf16_value(pairs.x >> 16), bf16_value(pairs.y), bf16_value(pairs.y >> 16)};
        }
        if (count >= QUAD && !in_bf16 && is_aligned<float4>(from.values)) {
            float4 four = *static_cast<const float4*>(from.values);
            return {four.x, four.y, four.z, four.w};
        }
        return QUAD_OF(i, i < count ? from[i] : 0.0f);
    }
};

INLINE Input in_f32(const float* values) { return {values, false}; }

// An output that a kernel adds to, in f32 or in bf16. A blank output counts as zeros: it is overwritten, never read.
struct Output {
    float* values;
    FIELD int in_bf16;
    FIELD int blank;

    INLINE u16* halves() const { return reinterpret_cast<u16*>(values); }
    INLINE Output overwritten() const { return {values, in_bf16, true}; }

    INLINE void add(i64 at, float value) const {
        if (in_bf16) {
            halves()[at] = bf16_pair(blank ? value : bf16_value(halves()[at]) + value, 0.0f);
        } else {
            values[at] = blank ? value : values[at] + value;
        }
    }

    // Adds the first `count` values, or all four.
    INLINE void add(i64 at, i64 count, Quad quad) const {
        if (count < QUAD || !(in_bf16 ? is_aligned<uint2>(halves() + at) : is_aligned<float4>(values + at))) {
            UNROLL for (int i = 0; i < QUAD; ++i) {
                if (i < count) add(at + i, quad[i]);
            }
            return;
        }
        if (!blank) {
            Quad before = Input{values, in_bf16}.quad(at, QUAD);
            quad = QUAD_OF(i, before[i] + quad[i]);
        }
        if (in_bf16) {
            *reinterpret_cast<uint2*>(halves() + at) = {bf16_pair(quad[0], quad[1]), bf16_pair(quad[2], quad[3])};
        } else {
            *reinterpret_cast<float4*>(values + at) = {quad[0], quad[1], quad[2], quad[3]};
        }
    }
};

// A list of row numbers, each checked to be below `bound`. A null list is the identity.
struct Index {
    const u32* list;
    FIELD u32 bound;

    INLINE i64 operator()(i64 at) const {
        if (!list) return at;
        u32 row = list[at];
        if (row >= bound) __trap();
        return row;
    }
};

// Up to MOST jobs in one launch.
template <class Job, int MOST>
struct Batch {
    Job jobs[MOST];
    FIELD int count;

    // The grid's blocks take the jobs in turn, so that jobs with the same input read it at the same time, through L2.
    // Every job gets as many blocks as the largest needs.
    INLINE const Job& job() const { return jobs[blockIdx.x % count]; }
    INLINE u32 block() const { return blockIdx.x / count; }
};

// A grid-stride loop over 0..length.
#define FOR_EACH(at, length) \
    ROLLED for (i64 at = i64(blockIdx.x) * THREADS + threadIdx.x; at < (length); at += i64(gridDim.x) * THREADS)

// A grid-stride loop over every fourth index in 0..length.
#define FOR_EACH_QUAD(at, length)                                                      \
    ROLLED for (i64 at = (i64(blockIdx.x) * THREADS + threadIdx.x) * QUAD; at < (length); \
                at += i64(gridDim.x) * THREADS * QUAD)

// In a row-wise kernel, the threads along threadIdx.x are a row's *team*: one warp, or the block for a wide row.
INLINE i64 team_row() { return i64(blockIdx.x) * blockDim.y + threadIdx.y; }
#define FOR_COLS(col, width) for (int col = threadIdx.x; col < (width); col += blockDim.x)
#define FOR_QUADS(col, width) ROLLED for (int col = threadIdx.x * QUAD; col < (width); col += blockDim.x * QUAD)

struct Plus {
    INLINE float operator()(float a, float b) const { return a + b; }
};
struct Larger {
    INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces over each run of LANES lanes. Every lane of the run gets the result.
template <int LANES = WARP, class Combine>
INLINE float across_lanes(float value, Combine combine) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

template <class Combine>
INLINE float across_team(float value, Combine combine) {
    __shared__ float of_warp[THREADS / WARP];
    value = across_lanes(value, combine);
    if (blockDim.x == WARP) return value;
    if (lane() == 0) of_warp[warp()] = value;
    __syncthreads();
    value = across_lanes<THREADS / WARP>(of_warp[lane() % (THREADS / WARP)], combine);
    __syncthreads();
    return value;
}

// The sum over this lane and those before it.
INLINE int running_total(int value) {
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
        int earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane() >= distance) value += earlier;
    }
    return value;
}

// Consecutive rows of one group.
struct Piece {
    int group, first, rows;
};

// Splits rows into consecutive groups: one for each expert or packed sequence. Without offsets there is one group.
struct Groups {
    const u32* offsets;
    FIELD int count;
    FIELD int rows;

    INLINE int start(int group) const {
        if (!offsets) return group * rows;
        if (offsets[group] > u32(rows)) __trap();
        return offsets[group];
    }

    // Cuts every group into pieces of at most SIZE rows, and returns the `piece`-th, or an empty one past the last.
    // The host need not know the offsets: rows / SIZE + count blocks are always enough. Call it with a whole warp.
    template <int SIZE>
    INLINE Piece find(int piece) const {
        ROLLED for (int base = 0; base < count; base += WARP) {
            int first = start(min(base + lane(), count)), end = start(min(base + lane() + 1, count));
            int in_group = pieces(end - first, SIZE), through = running_total(in_group);
            if (u32 reached = __ballot_sync(ALL_LANES, piece < through)) {
                int owner = WARP - __popc(reached);
                first += (piece - (through - in_group)) * SIZE;
                int length = min(end - first, SIZE);
                return {base + owner, __shfl_sync(ALL_LANES, first, owner), __shfl_sync(ALL_LANES, length, owner)};
            }
            piece -= __shfl_sync(ALL_LANES, through, WARP - 1);
        }
        return {0, 0, 0};
    }
};
