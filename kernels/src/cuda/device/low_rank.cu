// Grouped f32 products with one short side: the experts' LoRA factors and their gradients.
//
// At rank 16 these do 8 FLOPs for each byte, and a GB10 could do 100: they wait for memory, not for tensor cores.
#include "common.cuh"

constexpr int BLOCK = 128;
// Each thread makes OWN x OWN outputs.
constexpr int OWN = 4;

// Four blocks to an SM hide each other's waits, and leave a thread the registers for a whole step's loads.
#define LOW_RANK_KERNEL KERNEL __launch_bounds__(BLOCK, 4)

// DEPTH x SIDE values of an operand in shared memory.
template <int SIDE, int DEPTH>
struct Panel {
    static constexpr int TURNS = SIDE * DEPTH / BLOCK;

    // The padding spreads 8 depths of 4 neighbours over all 32 banks.
    alignas(16) float values[DEPTH][SIDE + 4];

    // Fills the panel with `value(side, depth)`, so that neighbouring lanes read along the operand's stored rows.
    template <bool ALONG_DEPTH, class Value>
    INLINE void fill(Value value) {
        UNROLL for (int turn = 0; turn < TURNS; ++turn) {
            u32 own = threadIdx.x % BLOCK, flat = turn * BLOCK + own;
            int side = ALONG_DEPTH ? turn / (DEPTH / 8) * (BLOCK / 8) + own / 8 : flat % SIDE;
            int depth = ALONG_DEPTH ? turn % (DEPTH / 8) * 8 + own % 8 : flat / SIDE;
            values[depth][side] = value(side, depth);
        }
    }

    INLINE float4 four(int side, int depth) const { return *reinterpret_cast<const float4*>(&values[depth][side]); }
};

// A block's ROWS x COLS outputs.
template <int ROWS, int COLS, int DEPTH>
struct Product {
    static_assert(ROWS * COLS == BLOCK * OWN * OWN);

    float sums[OWN][OWN] = {};

    static INLINE int first_row() { return threadIdx.x / (COLS / OWN) * OWN; }
    static INLINE int first_col() { return threadIdx.x % (COLS / OWN) * OWN; }

    INLINE void add_step(const Panel<ROWS, DEPTH>& left, const Panel<COLS, DEPTH>& right) {
        __syncthreads();
        _Pragma("unroll 8") for (int k = 0; k < DEPTH; ++k) {
            float4 a = left.four(first_row(), k), b = right.four(first_col(), k);
            float column[] = {a.x, a.y, a.z, a.w}, row[] = {b.x, b.y, b.z, b.w};
            UNROLL for (int i = 0; i < OWN * OWN; ++i) sums[i / OWN][i % OWN] += column[i / OWN] * row[i % OWN];
        }
        __syncthreads();
    }

    INLINE void add_to(Sum out, i64 corner, int stride, int rows, int cols) const {
        bool aligned = !out.in_bf16 && stride % OWN == 0 && reinterpret_cast<u64>(out.values) % sizeof(float4) == 0;
        UNROLL for (int i = 0; i < OWN; ++i) {
            if (first_row() + i >= rows || first_col() >= cols) return;
            i64 at = corner + i64(first_row() + i) * stride + first_col();
            const float* sum = sums[i];
            if (aligned) {
                float4* four = reinterpret_cast<float4*>(out.values + at);
                float4 before = out.blank ? float4{} : *four;
                *four = {before.x + sum[0], before.y + sum[1], before.z + sum[2], before.w + sum[3]};
            } else {
                UNROLL for (int j = 0; j < OWN; ++j) {
                    if (first_col() + j < cols) out.add(at + j, sum[j]);
                }
            }
        }
    }
};

// out[rows of g] += x[gather] · factors[g], where a factor is [depth, width], or is stored as its transpose.
template <int ROWS, int COLS, int DEPTH>
INLINE void multiply(Reals x, const float* factors, int depth, int width, bool transposed, Groups groups,
                     Index gather, Sum out) {
    __shared__ Panel<ROWS, DEPTH> left;
    __shared__ Panel<COLS, DEPTH> right;
    u32 across = pieces(width, COLS);
    Piece piece = groups.find<ROWS>(blockIdx.x / across);
    if (piece.rows == 0) return;
    int first_col = blockIdx.x % across * COLS, cols = width - first_col;
    const float* factor = factors + i64(piece.group) * depth * width + i64(first_col) * (transposed ? depth : 1);

    __shared__ u32 sources[ROWS];
    if (threadIdx.x < ROWS) sources[threadIdx.x] = gather(piece.first + min(int(threadIdx.x), piece.rows - 1));
    __syncthreads();

    Product<ROWS, COLS, DEPTH> product;
    ROLLED for (int first = 0; first < depth; first += DEPTH) {
        int left_over = depth - first;
        left.template fill<true>(
            [&](int row, int k) { return k < left_over ? x[i64(sources[row]) * depth + first + k] : 0.0f; });
        auto value = [&](int col, int k, i64 at) { return col < cols && k < left_over ? __ldg(factor + at) : 0.0f; };
        if (transposed) {
            right.template fill<true>([&](int col, int k) { return value(col, k, i64(col) * depth + first + k); });
        } else {
            right.template fill<false>([&](int col, int k) { return value(col, k, i64(first + k) * width + col); });
        }
        product.add_step(left, right);
    }
    product.add_to(out, i64(piece.first) * width + first_col, width, piece.rows, cols);
}

// From a wide input to the rank.
constexpr int DOWN_ROWS = 128, DOWN_COLS = 16;
TILING(low_rank_down, BLOCK, DOWN_ROWS, DOWN_COLS)
LOW_RANK_KERNEL low_rank_down(Reals x, const float* factors, int depth, int width, int transposed,
                              Groups groups, Index gather, Sum out) {
    multiply<DOWN_ROWS, DOWN_COLS, 32>(x, factors, depth, width, transposed, groups, gather, out);
}

// From the rank to a wide output.
constexpr int UP_ROWS = 32, UP_COLS = 64;
TILING(low_rank_up, BLOCK, UP_ROWS, UP_COLS)
LOW_RANK_KERNEL low_rank_up(Reals x, const float* factors, int depth, int width, int transposed,
                            Groups groups, Index gather, Sum out) {
    multiply<UP_ROWS, UP_COLS, 16>(x, factors, depth, width, transposed, groups, gather, out);
}

// out[g] += narrow[rows of g]ᵀ · wide[gather[rows of g]]. One block walks all of a group's rows, in order.
constexpr int OUTER_ROWS = 16, OUTER_COLS = 128;
TILING(low_rank_outer, BLOCK, OUTER_ROWS, OUTER_COLS)
LOW_RANK_KERNEL low_rank_outer(const float* narrow, int rank, Reals wide, int width, Groups groups,
                               Index gather, Sum out) {
    constexpr int ROWS = OUTER_ROWS, COLS = OUTER_COLS, DEPTH = 16;
    __shared__ Panel<ROWS, DEPTH> left;
    __shared__ Panel<COLS, DEPTH> right;
    __shared__ u32 sources[DEPTH];
    u32 down = pieces(rank, ROWS), across = pieces(width, COLS);
    int group = blockIdx.x / down / across, end = groups.start(group + 1);
    int first_row = blockIdx.x % down * ROWS, rows = rank - first_row;
    int first_col = blockIdx.x / down % across * COLS, cols = width - first_col;

    Product<ROWS, COLS, DEPTH> product;
    ROLLED for (int first = groups.start(group); first < end; first += DEPTH) {
        int left_over = end - first;
        if (threadIdx.x < DEPTH) sources[threadIdx.x] = gather(min(first + int(threadIdx.x), end - 1));
        __syncthreads();
        left.fill<false>([&](int row, int k) {
            return row < rows && k < left_over ? __ldg(narrow + i64(first + k) * rank + first_row + row) : 0.0f;
        });
        right.fill<false>([&](int col, int k) {
            return col < cols && k < left_over ? wide[i64(sources[k]) * width + first_col + col] : 0.0f;
        });
        product.add_step(left, right);
    }
    product.add_to(out, (i64(group) * rank + first_row) * width + first_col, width, rows, cols);
}
