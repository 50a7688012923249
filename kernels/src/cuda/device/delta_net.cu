// Gated DeltaNet, as kernels/src/delta_net.rs defines it.
//
// Each row of a head's state evolves independently of the others, and so does each column once every w is known. So a
// few lanes keep one row or column, a *line*, in registers while they scan the sequence. Only generation's carried
// states go to memory. In the backward pass, the scans of rows give dW, and the scans of columns give dQ and dK.
#include "activation.cuh"
#include "delta_net.cuh"

// The convolution at the team's row, whose sequence has the rows first..end.
struct Convolution {
    const DeltaNet& problem;
    Input x;
    const float* filters;
    int sequence, first, end;

    INLINE Convolution(const DeltaNet& problem, Input x, const float* filters, i64 row)
        : problem(problem), x(x), filters(filters), sequence(problem.sequences.find<1>(row).group),
          first(problem.sequences.start(sequence)), end(problem.sequences.start(sequence + 1)) {}

    INLINE float filter(int col, int back) const { return filters[(col + 1) * problem.taps - 1 - back]; }

    // `recent` has the rows that precede this sequence, or is null for zeros.
    INLINE float sum(i64 row, int col, const float* recent = nullptr) const {
        float total = 0.0f;
        ROLLED for (int back = 0; back < problem.taps; ++back) {
            i64 before = row - back - first + problem.taps - 1;
            if (row - back >= first) {
                total += filter(col, back) * x[(row - back) * problem.channels() + col];
            } else if (recent) {
                total += filter(col, back) * recent[before * problem.channels() + col];
            }
        }
        return total;
    }
};

// The vector that a warp works on: one head's query, key or value in one row.
struct HeadVector {
    i64 row, start;
    int number, col, size;
    // The length to which the vector is normalized, or zero for a value, which is not normalized.
    float target;

    INLINE HeadVector(const DeltaNet& problem) {
        int keyed = 2 * problem.key_heads, in_row = keyed + problem.value_heads;
        row = team_row() / in_row, number = team_row() % in_row;
        size = number < keyed ? problem.key_dim : problem.value_dim;
        col = number < keyed ? number * size : problem.value(number - keyed);
        start = row * problem.channels() + col;
        target = number < problem.key_heads ? problem.query_length : number < keyed ? 1.0f : 0.0f;
    }
};

// Applies the convolution, SiLU and the L2 norm. `prepared` is shaped like `x`.
KERNEL delta_prepare(DeltaNet problem, Input x, const float* filters, Carried carried, float* prepared) {
    HeadVector vec(problem);
    if (vec.row >= problem.sequences.rows) return;
    Convolution convolution(problem, x, filters, vec.row);
    const float* recent = carried.recent;
    if (recent) recent += carried.slots(convolution.sequence) * (problem.taps - 1) * problem.channels();
    float squares = 0.0f;
    FOR_COLS(i, vec.size) {
        float value = prepared[vec.start + i] = silu(convolution.sum(vec.row, vec.col + i, recent)).value;
        squares += value * value;
    }
    float length = sqrtf(across_lanes(squares, Plus()) + problem.epsilon);
    if (vec.target > 0.0f) FOR_COLS(i, vec.size) prepared[vec.start + i] *= vec.target / length;
}

struct Gates {
    Input steps, strengths;
    const float *log_rates, *step_biases;

    // The log-decay in one `col` of a row of steps, and its slope.
    INLINE Point log_decay(const DeltaNet& problem, bool by_channel, i64 row, int col) const {
        int decays = by_channel ? problem.key_dim : 1;
        float rate = expf(log_rates[col / decays]);
        float step = steps[row * problem.value_heads * decays + col] + step_biases[col];
        if (!by_channel) return {-rate * (fmaxf(step, 0.0f) + log1pf(expf(-fabsf(step)))), -rate * sigmoid(step).value};
        Point share = sigmoid(rate * step);
        return {problem.lowest * share.value, problem.lowest * rate * share.slope};
    }
};

// Writes each token's decay and strength in each head.
KERNEL delta_gates(DeltaNet problem, Gates in, float2* gates) {
    int heads = problem.value_heads;
    FOR_EACH(at, i64(problem.sequences.rows) * heads) {
        float log_decay = problem.channel_sums ? 0.0f : in.log_decay(problem, false, at / heads, at % heads).value;
        gates[at] = {expf(log_decay), sigmoid(in.strengths[at]).value};
    }
}

// A team takes a chunk, or a token.
KERNEL delta_channel_sums(DeltaNet problem, Gates in, int is_chunked, float* sums) {
    Piece piece = is_chunked ? problem.sequences.find<CHUNK>(team_row()) : problem.sequences.find<1>(team_row());
    int width = problem.value_heads * problem.key_dim;
    ROLLED FOR_COLS(col, width) {
        float sum = 0.0f;
        ROLLED for (i64 row = piece.first; row < piece.first + piece.rows; ++row) {
            sums[row * width + col] = sum += in.log_decay(problem, true, row, col).value;
        }
    }
}

// Stores each sequence's last `taps - 1` rows in its slot of `recent`.
KERNEL delta_remember(DeltaNet problem, Input x, Carried carried) {
    int channels = problem.channels(), kept = problem.taps - 1;
    FOR_EACH(at, i64(problem.sequences.count) * channels) {
        int sequence = at / channels, col = at % channels;
        int first = problem.sequences.start(sequence), end = problem.sequences.start(sequence + 1);
        float* recent = carried.recent + carried.slots(sequence) * kept * channels + col;
        ROLLED for (int i = 0; i < kept; ++i) {
            i64 row = end - kept + i;
            recent[i * channels] = row >= first ? x[row * channels + col] : recent[(i + end - first) * channels];
        }
    }
}

// As in `delta_net.rs`.
constexpr int LINE_LANES = 8;
constexpr int LONGEST_LINE = 128;

// A vector in the registers of LINE_LANES lanes. Its size is a multiple of four.
struct Line {
    static constexpr int PIECES = LONGEST_LINE / LINE_LANES / 4;

    int size;
    float4 pieces[PIECES] = {};

#define FOR_PIECES(p) UNROLL for (int p = 0; p < PIECES; ++p) if (place(p) * 4 < size)

    static INLINE int place(int piece) { return piece * LINE_LANES + lane() % LINE_LANES; }

    INLINE explicit Line(int size) : size(size) {}

    INLINE Line(const float* values, int size) : size(size) {
        FOR_PIECES(p) pieces[p] = reinterpret_cast<const float4*>(values)[place(p)];
    }

    INLINE void store(float* values) const { FOR_PIECES(p) reinterpret_cast<float4*>(values)[place(p)] = pieces[p]; }

    INLINE void scale(float factor) {
        FOR_PIECES(p) {
            float4& y = pieces[p];
            y = {y.x * factor, y.y * factor, y.z * factor, y.w * factor};
        }
    }

    INLINE void decay(const Line& logarithms) {
        FOR_PIECES(p) {
            float4 &y = pieces[p], x = logarithms.pieces[p];
            y = {y.x * expf(x.x), y.y * expf(x.y), y.z * expf(x.z), y.w * expf(x.w)};
        }
    }

    INLINE void add(float factor, const Line& other) {
        FOR_PIECES(p) {
            float4 &y = pieces[p], x = other.pieces[p];
            y = {y.x + factor * x.x, y.y + factor * x.y, y.z + factor * x.z, y.w + factor * x.w};
        }
    }

    // Call it with the whole warp.
    INLINE float dot(const Line& other) const {
        float sum = 0.0f;
        FOR_PIECES(p) {
            float4 a = pieces[p], b = other.pieces[p];
            sum += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
        }
        return across_lanes<LINE_LANES>(sum, Plus());
    }
};

// The line that this lane works on, where each state has `lines` lines. All lines of a warp belong to one state.
struct Scan {
    const DeltaNet& problem;
    int line, head, sequence, first = 0, end = 0;
    bool is_idle, writes = lane() % LINE_LANES == 0;

    INLINE Scan(const DeltaNet& problem, int lines) : problem(problem) {
        int number = (i64(blockIdx.x) * THREADS + threadIdx.x) / LINE_LANES;
        line = number % lines, head = number / lines % problem.value_heads;
        sequence = number / lines / problem.value_heads;
        is_idle = sequence >= problem.sequences.count;
        if (!is_idle) first = problem.sequences.start(sequence), end = problem.sequences.start(sequence + 1);
    }

    // The index of (row, head) in an array of [rows, value_heads].
    INLINE i64 vector(int row) const { return i64(row) * problem.value_heads + head; }
    INLINE i64 query(int row) const { return i64(row) * problem.channels() + problem.query(head); }
    INLINE i64 key(int row) const { return i64(row) * problem.channels() + problem.key(head); }
    INLINE i64 value(int row) const { return i64(row) * problem.channels() + problem.value(head); }

    // Applies a token's decays to a row of a state, and to a column.
    INLINE void decay_row(Line& state, int row, float of_head) const {
        if (!problem.channel_sums) return state.scale(of_head);
        state.decay(Line(problem.channel_sums + vector(row) * problem.key_dim, state.size));
    }
    INLINE void decay_column(Line& state, int row, float of_head) const {
        state.scale(problem.channel_sums ? expf(problem.channel_sums[vector(row) * problem.key_dim + line]) : of_head);
    }
};

// Writes each token's output, or with `wants_w` its w, which the backward pass needs.
KERNEL delta_forward(DeltaNet problem, const float* prepared, const float2* gates, Carried carried, int wants_w,
                     Output out) {
    Scan scan(problem, problem.value_dim);
    if (scan.is_idle) return;
    int size = problem.key_dim;
    float* stored = carried.states;
    if (stored) stored += (scan.vector(carried.slots(scan.sequence)) * problem.value_dim + scan.line) * size;
    Line state = stored ? Line(stored, size) : Line(size);
    ROLLED for (int row = scan.first; row < scan.end; ++row) {
        Line q(prepared + scan.query(row), size), k(prepared + scan.key(row), size);
        float2 gate = gates[scan.vector(row)];
        scan.decay_row(state, row, gate.x);
        float w = prepared[scan.value(row) + scan.line] - state.dot(k);
        state.add(gate.y * w, k);
        float result = wants_w ? w : state.dot(q);
        if (scan.writes) out.add(scan.vector(row) * problem.value_dim + scan.line, result);
    }
    if (carried.advances) state.store(stored);
}

// dS += d_out qᵀ;  du = dS k;  dS ← α (dS - β du kᵀ)
KERNEL delta_backward_writes(DeltaNet problem, Backward in, float* du) {
    Scan scan(problem, problem.value_dim);
    Line d_state(problem.key_dim);
    ROLLED for (int row = scan.end - 1; row >= scan.first; --row) {
        Line q(in.prepared + scan.query(row), d_state.size), k(in.prepared + scan.key(row), d_state.size);
        float2 gate = in.gates[scan.vector(row)];
        i64 at = scan.vector(row) * problem.value_dim + scan.line;
        d_state.add(in.d_out[at], q);
        float gradient = d_state.dot(k);
        d_state.add(-gate.y * gradient, k);
        scan.decay_row(d_state, row, gate.x);
        if (scan.writes) du[at] = gradient;
    }
}

// Writes `partials`, [rows, value_heads, 3, key_dim]: each value head's term of dq, of dk through S k, and of dk
// through β w kᵀ. A forward scan of S's columns gives the first two, and a backward scan of dS's gives the third.
KERNEL delta_backward_keys(DeltaNet problem, Backward in, float* partials) {
    Scan scan(problem, problem.key_dim);
    int size = problem.value_dim;
    auto write = [&](int row, int part, float value) {
        if (scan.writes) partials[(scan.vector(row) * 3 + part) * problem.key_dim + scan.line] = value;
    };
    auto of = [&](const float* all, int row) { return Line(all + scan.vector(row) * size, size); };
    Line state(size);
    ROLLED for (int row = scan.first; row < scan.end; ++row) {
        Line d_out = of(in.d_out, row), w = of(in.w, row), du = of(in.du, row);
        float2 gate = in.gates[scan.vector(row)];
        scan.decay_column(state, row, gate.x);
        write(row, 1, -gate.y * state.dot(du));
        state.add(gate.y * in.prepared[scan.key(row) + scan.line], w);
        write(row, 0, state.dot(d_out));
    }
    Line d_state(size);
    ROLLED for (int row = scan.end - 1; row >= scan.first; --row) {
        Line d_out = of(in.d_out, row), w = of(in.w, row), du = of(in.du, row);
        float2 gate = in.gates[scan.vector(row)];
        d_state.add(in.prepared[scan.query(row) + scan.line], d_out);
        write(row, 2, gate.y * d_state.dot(w));
        d_state.add(-gate.y * in.prepared[scan.key(row) + scan.line], du);
        scan.decay_column(d_state, row, gate.x);
    }
}

// A warp takes one head in one row. With γ the running sum of the log-decays, a token reads the state with exp(γ) q and
// exp(γ) k, and writes to it with exp(-γ) k. `d_sums` is the gradient of γ.
KERNEL delta_backward_gates(DeltaNet problem, Backward in, const float* partials, float* d_sums, Output d_strengths) {
    i64 at = team_row(), row = at / problem.value_heads;
    if (row >= problem.sequences.rows) return;
    int head = at % problem.value_heads, size = problem.key_dim;
    const float *vectors = in.prepared + row * problem.channels(), *terms = partials + at * 3 * size;
    float d_sum = 0.0f, d_strength = 0.0f, strength = in.gates[at].y;
    FOR_COLS(i, size) {
        float of_channel = vectors[problem.query(head) + i] * terms[i];
        of_channel += vectors[problem.key(head) + i] * (terms[size + i] - terms[2 * size + i]);
        if (problem.channel_sums) d_sums[at * size + i] = of_channel;
        d_sum += of_channel;
    }
    FOR_COLS(i, problem.value_dim) d_strength += in.du[at * problem.value_dim + i] * in.w[at * problem.value_dim + i];
    d_sum = across_lanes(d_sum, Plus()), d_strength = across_lanes(d_strength, Plus());
    if (lane() == 0 && !problem.channel_sums) d_sums[at] = d_sum;
    if (lane() == 0) d_strengths.add(at, d_strength * strength * (1.0f - strength));
}

// A token's log-decay is a term of γ at that token and at all later ones, so its gradient is a suffix sum of `d_sums`.
KERNEL delta_backward_steps(DeltaNet problem, Gates in, const float* d_sums, Output d_steps) {
    int width = problem.value_heads * (problem.channel_sums ? problem.key_dim : 1);
    FOR_EACH(number, i64(problem.sequences.count) * width) {
        int sequence = number / width, col = number % width;
        float later = 0.0f;
        for (int row = problem.sequences.start(sequence + 1) - 1; row >= problem.sequences.start(sequence); --row) {
            later += d_sums[i64(row) * width + col];
            d_steps.add(i64(row) * width + col, later * in.log_decay(problem, problem.channel_sums, row, col).slope);
        }
    }
}

// The backward pass of `delta_prepare`'s L2 norm and SiLU. `d_sums` is the gradient of the convolution's output.
// For y = target · x / length: dx = target / length · (dy - x (x · dy) / length²).
KERNEL delta_backward_prepare(DeltaNet problem, Input x, const float* filters, Backward in, const float* partials,
                              float* d_sums) {
    HeadVector vec(problem);
    if (vec.row >= problem.sequences.rows) return;
    Convolution convolution(problem, x, filters, vec.row);
    auto dy = [&](int i) {
        if (vec.target == 0.0f) {
            i64 at = vec.row * problem.value_heads + vec.number - 2 * problem.key_heads;
            return in.gates[at].y * in.du[at * vec.size + i];
        }
        float sum = 0.0f;
        ROLLED for (int sharer = 0; sharer < problem.sharing(); ++sharer) {
            i64 at = vec.row * problem.value_heads + vec.number % problem.key_heads * problem.sharing() + sharer;
            const float* terms = partials + at * 3 * vec.size + i;
            sum += vec.number < problem.key_heads ? terms[0] : terms[vec.size] + terms[2 * vec.size];
        }
        return sum;
    };
    float factor = 1.0f, projection = 0.0f;
    if (vec.target > 0.0f) {
        float squares = 0.0f;
        FOR_COLS(i, vec.size) {
            float value = silu(convolution.sum(vec.row, vec.col + i)).value;
            squares += value * value, projection += value * dy(i);
        }
        squares = across_lanes(squares, Plus()) + problem.epsilon;
        factor = vec.target / sqrtf(squares), projection = across_lanes(projection, Plus()) / squares;
    }
    FOR_COLS(i, vec.size) {
        Point point = silu(convolution.sum(vec.row, vec.col + i));
        d_sums[vec.start + i] = factor * (dy(i) - point.value * projection) * point.slope;
    }
}

KERNEL delta_backward_convolve(DeltaNet problem, const float* filters, const float* d_sums, Output dx) {
    i64 row = team_row();
    if (row >= problem.sequences.rows) return;
    Convolution convolution(problem, {}, filters, row);
    FOR_COLS(col, problem.channels()) {
        float sum = 0.0f;
        ROLLED for (int back = 0; back < problem.taps && row + back < convolution.end; ++back) {
            sum += convolution.filter(col, back) * d_sums[(row + back) * problem.channels() + col];
        }
        dx.add(row * problem.channels() + col, sum);
    }
}
