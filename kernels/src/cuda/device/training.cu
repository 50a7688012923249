// The loss, the greedy token, the gradient's norm and the optimizer.
#include "activation.cuh"

// A row's largest logit, and the sum of its exponentials relative to that. A row is too long for the cache, so one pass
// finds both (online softmax). `read(col)` is called once for each of the thread's logits.
struct Softmax {
    float row_max, total;

    template <class Read>
    INLINE Softmax(int width, Read read) {
        float thread_max = LOWEST, thread_total = 0.0f;
        FOR_COLS(col, width) {
            float logit = read(col), new_max = fmaxf(thread_max, logit);
            thread_total = thread_total * expf(thread_max - new_max) + expf(logit - new_max);
            thread_max = new_max;
        }
        row_max = across_team(thread_max, Larger());
        total = across_team(thread_total * expf(thread_max - row_max), Plus());
    }
};

// Writes a row's loss, and replaces its logits by their gradient: softmax - one_hot, times the slope of the soft cap.
// A `cap` of zero is none.
KERNEL cross_entropy(float* logits, Index labels, float cap, int rows, double* losses) {
    if (team_row() >= rows) return;
    int width = labels.bound, label = labels(team_row());
    logits += team_row() * width;
    auto capped = [&](int col) { return cap > 0.0f ? soft_cap(logits[col], cap) : Point{logits[col], 1.0f}; };
    auto [row_max, total] = Softmax(width, [&](int col) { return capped(col).value; });
    FOR_COLS(col, width) {
        auto [logit, slope] = capped(col);
        if (col == label) losses[team_row()] = (row_max - logit) + logf(total);
        logits[col] = (expf(logit - row_max) / total - (col == label ? 1.0f : 0.0f)) * slope;
    }
}

// Writes the first column with the row's largest logit, as a float, and its log-probability.
KERNEL most_likely(const float* logits, int rows, int width, float* columns, float* logprobs) {
    if (team_row() >= rows) return;
    float best = -INFINITE, best_col = 0.0f;
    auto [row_max, total] = Softmax(width, [&](int col) {
        float logit = logits[team_row() * width + col];
        if (logit > best) best = logit, best_col = col;
        return logit;
    });
    float first = -across_team(best == row_max ? -best_col : -float(width - 1), Larger());
    if (threadIdx.x == 0) columns[team_row()] = first, logprobs[team_row()] = -logf(total);
}

// The values of one tensor that a block takes.
constexpr int BLOCK_VALUES = 8192;

// The tensors that one launch works on. Each tensor has a consecutive range of the grid's blocks.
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
        Entry entry = entries[low];
        i64 first = (blockIdx.x - entry.first_block) * BLOCK_VALUES, end = min(first + BLOCK_VALUES, entry.length);
        for (i64 at = first + threadIdx.x; at < end; at += THREADS) visit(entry.fields, at);
    }
};

// Writes each block's sum of squares.
TILING(partial_squares, THREADS, 1, BLOCK_VALUES)
KERNEL partial_squares(Table<const float*> tensors, float* sums) {
    float sum = 0.0f;
    tensors.for_each([&](const float* values, i64 at) { sum += values[at] * values[at]; });
    sum = across_team(sum, Plus());
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// total += the sum of `terms`, in f64. It is launched with a single block.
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
    Output weights, first, second;
};

// Clips as the host's `Clipping::scale` does, from the gradients' sum of `squares`.
TILING(adamw, THREADS, 1, BLOCK_VALUES)
KERNEL adamw(Table<Parameter> parameters, const double* squares, float max_norm) {
    float norm = sqrt(*squares);
    if (!(norm < INFINITE)) return;
    float gradient_scale = max_norm > 0.0f ? fminf(max_norm / (norm + 1e-6f), 1.0f) : 1.0f;
    parameters.for_each([&](const Parameter& entry, i64 at) {
        const AdamW& update = entry.update;
        float &weight = entry.weights.values[at], &first = entry.first.values[at], &second = entry.second.values[at];
        float gradient = entry.gradients[at] * gradient_scale, decayed = weight * update.decay;
        float m = first + update.first_rate * (gradient - first);
        float v = second * update.second_beta + update.second_rate * gradient * gradient;
        first = m;
        second = v;
        weight = decayed - update.step_size * m / (sqrtf(v) / update.root_correction + update.epsilon);
    });
}
