// Hyper-connections, as kernels/src/streams.rs defines them. A block takes one token.
#include "activation.cuh"

// As in `streams.rs`.
constexpr int STREAMS = 4, WRITE = STREAMS, MIX = 2 * STREAMS, ENTRIES = STREAMS * STREAMS, WEIGHTS = MIX + ENTRIES;
constexpr int MOST_STEPS = 64;

struct Connections {
    const float *scales, *biases;
    FIELD float norm_eps;
    FIELD float eps;
    // Of Sinkhorn's. The even ones normalize the columns.
    FIELD int steps;

    INLINE float scale(int index) const { return scales[min(index / STREAMS, 2)]; }
};

// The block's token in a matrix of streams.
struct Streams {
    FIELD int width;

    INLINE i64 start(int stream) const { return (i64(blockIdx.x) * STREAMS + stream) * width; }
    INLINE Quad quad(const float* all, int stream, int col) const {
        return in_f32(all).quad(start(stream) + col, width - col);
    }

    // The same token in a matrix that is as wide as one stream.
    INLINE i64 single(int col) const { return i64(blockIdx.x) * width + col; }
};

INLINE Quad plus_scaled(Quad sum, float factor, Quad term) { return QUAD_OF(i, sum[i] + factor * term[i]); }

// Lane `i` holds the `i`-th entry of M, or the same for `i` - 16. This sums over its column, or its row.
INLINE float line_sum(float value, bool is_row) {
    value += __shfl_xor_sync(ALL_LANES, value, is_row ? 1 : STREAMS);
    return value + __shfl_xor_sync(ALL_LANES, value, is_row ? 2 : 2 * STREAMS);
}

// One warp's way from a token's products to its weights. Each lane has one of the eight sigmoids, and one entry of M.
struct Weights {
    int gate = lane() % MIX, entry = MIX + lane() % ENTRIES;
    Point of_gate;
    float softmax, mix;

    // Calls `keep(step, result, divisor)` for each of Sinkhorn's steps.
    template <class Keep>
    INLINE Weights(const Connections& connections, const float* products, float norm, Keep keep) {
        auto logit = [&](int at) { return products[at] * norm * connections.scale(at) + connections.biases[at]; };
        Point point = sigmoid(logit(gate));
        of_gate = gate < WRITE ? Point{point.value + connections.eps, point.slope}
                               : Point{2.0f * point.value, 2.0f * point.slope};
        float numerator = expf(logit(entry) - across_lanes<STREAMS>(logit(entry), Larger()));
        softmax = numerator / line_sum(numerator, true);
        mix = softmax + connections.eps;
        ROLLED for (int step = 0; step < connections.steps; ++step) {
            float divisor = line_sum(mix, step % 2) + connections.eps;
            mix /= divisor;
            keep(step, mix, divisor);
        }
    }
};

INLINE float inverse_root_mean(float squares, int width, float eps) {
    return 1.0f / sqrtf(across_team(squares, Plus()) / (STREAMS * width) + eps);
}

KERNEL read_streams(Connections connections, const float* x, const float* products, Streams streams, Output input,
                    float* all_weights) {
    __shared__ float reads[STREAMS];
    i64 first = i64(blockIdx.x) * WEIGHTS;
    float squares = 0.0f;
    FOR_QUADS(col, streams.width) {
        UNROLL for (int i = 0; i < STREAMS; ++i) squares += dot(streams.quad(x, i, col), streams.quad(x, i, col));
    }
    float norm = inverse_root_mean(squares, streams.width, connections.norm_eps);
    if (warp() == 0) {
        Weights weights(connections, products + first, norm, [](int, float, float) {});
        if (lane() < STREAMS) reads[lane()] = weights.of_gate.value;
        if (lane() < MIX) all_weights[first + weights.gate] = weights.of_gate.value;
        if (lane() < ENTRIES) all_weights[first + weights.entry] = weights.mix;
    }
    __syncthreads();
    FOR_QUADS(col, streams.width) {
        Quad sum;
        UNROLL for (int i = 0; i < STREAMS; ++i) sum = plus_scaled(sum, reads[i], streams.quad(x, i, col));
        input.add(streams.single(col), streams.width - col, sum);
    }
}

// For y = x / divisor: dx = (dy - Σ dy ∘ y) / divisor, summed over the line. The norm's derivative by a value of x is
// -norm³ · value / (STREAMS · width).
KERNEL read_streams_backward(Connections connections, const float* x, const float* products, Input d_input,
                             const float* d_weights, Streams streams, Output dx, Output d_products) {
    __shared__ float results[MOST_STEPS][WARP], divisors[MOST_STEPS][WARP], reads[STREAMS], through_norm;
    i64 first = i64(blockIdx.x) * WEIGHTS;
    float squares = 0.0f, d_reads[STREAMS] = {}, d_gate = d_weights[first + lane() % MIX];
    FOR_QUADS(col, streams.width) {
        Quad gradient = d_input.quad(streams.single(col), streams.width - col);
        UNROLL for (int i = 0; i < STREAMS; ++i) {
            Quad values = streams.quad(x, i, col);
            squares += dot(values, values), d_reads[i] += dot(values, gradient);
        }
    }
    float norm = inverse_root_mean(squares, streams.width, connections.norm_eps);
    UNROLL for (int i = 0; i < STREAMS; ++i) {
        float d_read = across_team(d_reads[i], Plus());
        if (lane() % MIX == i) d_gate += d_read;
    }
    if (warp() == 0) {
        Weights weights(connections, products + first, norm, [&](int step, float result, float divisor) {
            results[step][lane()] = result, divisors[step][lane()] = divisor;
        });
        float d_mix = d_weights[first + weights.entry];
        ROLLED for (int step = connections.steps - 1; step >= 0; --step) {
            d_mix = (d_mix - line_sum(d_mix * results[step][lane()], step % 2)) / divisors[step][lane()];
        }
        d_mix = weights.softmax * (d_mix - line_sum(d_mix * weights.softmax, true));
        // The first 16 lanes go on with M, and the next eight with the sigmoids.
        int at = lane() < ENTRIES ? weights.entry : weights.gate;
        float d_logit = lane() < ENTRIES ? d_mix : lane() < WEIGHTS ? d_gate * weights.of_gate.slope : 0.0f;
        float d_product = d_logit * connections.scale(at) * norm;
        if (lane() < WEIGHTS) d_products.add(first + at, d_product);
        float sum = across_lanes(d_product * products[first + at], Plus());
        if (lane() == 0) through_norm = -sum * norm * norm / (STREAMS * streams.width);
        if (lane() < STREAMS) reads[lane()] = weights.of_gate.value;
    }
    __syncthreads();
    FOR_QUADS(col, streams.width) {
        Quad gradient = d_input.quad(streams.single(col), streams.width - col);
        UNROLL for (int i = 0; i < STREAMS; ++i) {
            Quad sum = plus_scaled(plus_scaled({}, reads[i], gradient), through_norm, streams.quad(x, i, col));
            dx.add(streams.start(i) + col, streams.width - col, sum);
        }
    }
}

KERNEL write_streams(const float* x, Input y, const float* all_weights, Streams streams, Output out) {
    const float* weights = all_weights + i64(blockIdx.x) * WEIGHTS;
    FOR_QUADS(col, streams.width) {
        Quad written = y.quad(streams.single(col), streams.width - col), old[STREAMS];
        UNROLL for (int from = 0; from < STREAMS; ++from) old[from] = streams.quad(x, from, col);
        UNROLL for (int to = 0; to < STREAMS; ++to) {
            Quad sum = plus_scaled({}, weights[WRITE + to], written);
            UNROLL for (int from = 0; from < STREAMS; ++from) {
                sum = plus_scaled(sum, weights[MIX + from * STREAMS + to], old[from]);
            }
            out.add(streams.start(to) + col, streams.width - col, sum);
        }
    }
}

KERNEL write_streams_backward(const float* x, Input y, const float* all_weights, const float* d_out, Streams streams,
                              Output dx, Output dy, Output d_weights) {
    const float* weights = all_weights + i64(blockIdx.x) * WEIGHTS;
    float sums[WEIGHTS] = {};
    FOR_QUADS(col, streams.width) {
        Quad gradients[STREAMS];
        UNROLL for (int to = 0; to < STREAMS; ++to) gradients[to] = streams.quad(d_out, to, col);
        // Returns the gradient of `values`, which go to each stream with the weights from `first` on.
        auto backward = [&](Quad values, int first) {
            Quad sum;
            UNROLL for (int to = 0; to < STREAMS; ++to) {
                sums[first + to] += dot(values, gradients[to]);
                sum = plus_scaled(sum, weights[first + to], gradients[to]);
            }
            return sum;
        };
        int count = streams.width - col;
        dy.add(streams.single(col), count, backward(y.quad(streams.single(col), count), WRITE));
        UNROLL for (int from = 0; from < STREAMS; ++from) {
            dx.add(streams.start(from) + col, count, backward(streams.quad(x, from, col), MIX + from * STREAMS));
        }
    }
    __shared__ float of_warp[THREADS / WARP][WEIGHTS];
    UNROLL for (int at = 0; at < WEIGHTS; ++at) {
        float sum = at < WRITE ? 0.0f : across_lanes(sums[at], Plus());
        if (lane() == 0) of_warp[warp()][at] = sum;
    }
    __syncthreads();
    if (threadIdx.x >= WEIGHTS) return;
    float total = 0.0f;
    UNROLL for (int other = 0; other < THREADS / WARP; ++other) total += of_warp[other][threadIdx.x];
    d_weights.add(i64(blockIdx.x) * WEIGHTS + threadIdx.x, total);
}
