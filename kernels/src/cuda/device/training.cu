// The loss, the gradient's norm and the optimizer.
#include "common.cuh"

// Writes a row's loss, and replaces its logits by their gradient, softmax - one_hot.
// A row is too long for the cache, so one pass finds both the peak and the sum relative to it.
KERNEL cross_entropy(float* logits, Index labels, int rows, float* losses) {
    if (team_row() >= rows) return;
    constexpr float LOWEST = -0x1.fffffep127f;
    int width = labels.bound, label = labels(team_row());
    logits += team_row() * width;
    float own_peak = LOWEST, own_total = 0.0f;
    FOR_COLS(col, width) {
        float new_peak = fmaxf(own_peak, logits[col]);
        own_total = own_total * expf(own_peak - new_peak) + expf(logits[col] - new_peak);
        own_peak = new_peak;
    }
    float peak = across_team(own_peak, Larger());
    float total = across_team(own_total * expf(own_peak - peak), Plus());
    FOR_COLS(col, width) {
        if (col == label) losses[team_row()] = (peak - logits[col]) + logf(total);
        logits[col] = expf(logits[col] - peak) / total - (col == label ? 1.0f : 0.0f);
    }
}

// The values of one tensor that a block takes.
constexpr int BLOCK_VALUES = 8192;

// Tensors that one launch works on, each with blocks of its own.
template <class Fields>
struct Table {
    struct Entry {
        i64 first_block, length;
        Fields fields;
    };

    const Entry* entries;
    FIELD int count;

    // Calls `visit(fields, at)` for this thread's values.
    template <class Visit>
    INLINE void for_each(Visit visit) const {
        int low = 0;
        ROLLED for (int high = count; high - low > 1;) {
            int middle = (low + high) / 2;
            (entries[middle].first_block <= blockIdx.x ? low : high) = middle;
        }
        Entry own = entries[low];
        i64 first = (blockIdx.x - own.first_block) * BLOCK_VALUES, end = min(first + BLOCK_VALUES, own.length);
        for (i64 at = first + threadIdx.x; at < end; at += THREADS) visit(own.fields, at);
    }
};

// One sum for each block.
TILING(partial_squares, THREADS, 1, BLOCK_VALUES)
KERNEL partial_squares(Table<const float*> tensors, float* sums) {
    float sum = 0.0f;
    tensors.for_each([&](const float* values, i64 at) { sum += values[at] * values[at]; });
    sum = across_team(sum, Plus());
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// total += the sum of `terms`, in f64. One block.
KERNEL add_to_total(const float* terms, i64 length, double* total, int blank) {
    __shared__ double sums[THREADS];
    double sum = 0.0;
    FOR_EACH(at, length) sum += terms[at];
    sums[threadIdx.x] = sum;
    for (int half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    }
    if (threadIdx.x == 0) *total = blank ? sums[0] : *total + sums[0];
}

// A rate is 1 - beta. The step size includes the first moment's bias correction.
struct AdamW {
    FIELD float gradient_scale;
    FIELD float first_rate;
    FIELD float second_beta;
    FIELD float second_rate;
    FIELD float root_correction;
    FIELD float epsilon;
    FIELD float decay;
    FIELD float step_size;
};

struct Parameter {
    AdamW update;
    const float* gradients;
    Sum weights, first, second;
};

TILING(adamw, THREADS, 1, BLOCK_VALUES)
KERNEL adamw(Table<Parameter> parameters) {
    parameters.for_each([](const Parameter& own, i64 at) {
        const AdamW& update = own.update;
        float &weight = own.weights.values[at], &first = own.first.values[at], &second = own.second.values[at];
        float gradient = own.gradients[at] * update.gradient_scale, decayed = weight * update.decay;
        float m = first + update.first_rate * (gradient - first);
        float v = second * update.second_beta + update.second_rate * gradient * gradient;
        first = m;
        second = v;
        weight = decayed - update.step_size * m / (sqrtf(v) / update.root_correction + update.epsilon);
    });
}
