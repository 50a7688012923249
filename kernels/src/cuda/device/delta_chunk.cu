// The delta rule on tensor cores, 16 tokens at a step. These scans write what those in delta_net.cu do.
//
// With S the state at a chunk's start, D[i, j] the decay from token j to token i, and U = β ∘ W:
//
//   P = D ∘ Q Kᵀ for j ≤ i        A = D ∘ K Kᵀ for j < i
//   W = (I + A β)⁻¹ (V - from_start ∘ K Sᵀ)      out = from_start ∘ Q Sᵀ + P U      S ← decay S + (to_end ∘ U)ᵀ K
//
// A block takes one head of one sequence, and each warp keeps 16 lines of the state as accumulators. The gates'
// gradients are small differences of large sums, so every operand is split into two bf16 values, for 16 bits in all.
//
// Where each channel has a decay, the `Scores` have none, and the queries and keys take them: see `ChannelDecays`.
#include "delta_net.cuh"
#include "tensor_core.cuh"

// As in `delta_net.rs`.
constexpr int LONGEST_LINE = 128;
static_assert(THREADS / WARP * 16 == LONGEST_LINE);

// What does not depend on the state, for one chunk of one head. Tokens past a sequence's end neither decay nor write.
struct Scores {
    // P and A; or in the backward pass, D ∘ d_out Uᵀ for j ≤ i, and D ∘ dW Uᵀ for j < i.
    float reads[CHUNK][CHUNK], recalls[CHUNK][CHUNK];
    // (I + A β)⁻¹ and (I + β A)⁻¹
    float inverses[2][CHUNK][CHUNK];
    float from_start[CHUNK], to_end[CHUNK], strengths[CHUNK];
};

// A sequence's chunks are consecutive, and start after those of all earlier sequences.
INLINE i64 scores_index(const DeltaNet& problem, int sequence, int row, int head) {
    int first = problem.sequences.start(sequence);
    return i64(first / CHUNK + sequence + (row - first) / CHUNK) * problem.value_heads + head;
}

// An operand as the sum of two in bf16.
struct Split {
    Square high, low;

    INLINE void set(int pair, float first, float second) {
        u32 rounded = high.pairs[pair] = bf16_pair(first, second);
        low.pairs[pair] = bf16_pair(first - bf16_value(rounded), second - bf16_value(rounded >> 16));
    }

    // The left operand whose values are `value(row, col)`.
    template <class Value>
    static INLINE Split left(Value value) {
        Split split;
        UNROLL for (int pair = 0; pair < 4; ++pair) {
            int row = lane() / 4 + pair % 2 * 8, col = lane() % 4 * 2 + pair / 2 * 8;
            split.set(pair, value(row, col), value(row, col + 1));
        }
        return split;
    }

    // The 16 columns of `strip` from `first` on, as the left operand.
    template <int COLS>
    static INLINE Split left(const Strip<COLS>& strip, int first) {
        Split split;
        UNROLL for (int pair = 0; pair < 4; ++pair) {
            const float* values = strip.values[first / 8 + pair / 2] + pair % 2 * 2;
            split.set(pair, values[0], values[1]);
        }
        return split;
    }

    // The transpose of this left operand, as the right operand.
    INLINE Split transposed() const {
        auto swapped = [](const Square& square) {
            return Square{square.pairs[0], square.pairs[2], square.pairs[1], square.pairs[3]};
        };
        return {swapped(high), swapped(low)};
    }
};

template <int COLS>
INLINE void add_product(Strip<COLS>& sums, int first, const Split& left, const Split& right) {
    sums.add_product(first, left.low, right.high);
    sums.add_product(first, left.high, right.low);
    sums.add_product(first, left.high, right.high);
}

// One head's vector in each row of a matrix.
struct Vectors {
    const float* values;
    int stride, size;

    INLINE float operator()(i64 row, int col) const { return col < size ? values[row * stride + col] : 0.0f; }
};

// One chunk's decays in the channels of one head. That from token j to token i is READING at i times WRITING at j. Both
// are relative to the chunk's middle, so that neither overflows.
struct ChannelDecays {
    enum Kind { NONE, FROM_START, TO_END, READING, WRITING };

    // At the chunk's first token. They are null where a head has one decay.
    Vectors sums;
    int last;

    INLINE ChannelDecays(const DeltaNet& problem, int head, int first, int tokens) : last(tokens - 1) {
        int stride = problem.value_heads * problem.key_dim;
        const float* own = problem.channel_sums + i64(first) * stride + head * problem.key_dim;
        sums = {problem.channel_sums ? own : nullptr, stride, problem.key_dim};
    }

    INLINE explicit operator bool() const { return sums.values; }

    INLINE float operator()(Kind kind, int token, int channel) const {
        if (kind == NONE || !sums.values) return 1.0f;
        float own = sums(min(token, last), channel);
        if (kind == FROM_START) return expf(own);
        float other = sums(kind == TO_END ? last : last / 2, channel);
        return expf(kind == READING ? own - other : other - own);
    }
};

// A head's operands. Those of the backward pass are null in the forward pass.
struct HeadInputs {
    Vectors q, k, v, d_out, w, du;

    INLINE HeadInputs(const DeltaNet& problem, const Backward& in, int head) {
        int channels = problem.channels(), size = problem.value_dim, outputs = problem.value_heads * size;
        q = {in.prepared + problem.query(head), channels, problem.key_dim};
        k = {in.prepared + problem.key(head), channels, problem.key_dim};
        v = {in.prepared + problem.value(head), channels, size};
        d_out = {in.d_out + head * size, outputs, size};
        w = {in.w + head * size, outputs, size};
        du = {in.du + head * size, outputs, size};
    }
};

// A warp takes one chunk of one head. Once `in.du` is there, it writes the scores of the backward pass.
KERNEL delta_chunk_scores(DeltaNet problem, Backward in, Scores* all) {
    __shared__ float decays[THREADS / WARP][CHUNK][CHUNK + 1], strengths[THREADS / WARP][CHUNK];
    Piece piece = problem.sequences.find<CHUNK>(team_row() / problem.value_heads);
    if (piece.rows == 0) return;
    int head = team_row() % problem.value_heads, token = lane() % CHUNK;
    Scores& scores = all[scores_index(problem, piece.group, piece.first, head)];
    auto& decay = decays[threadIdx.y];
    float* strength = strengths[threadIdx.y];
    auto gate = [&](int i) {
        return i < piece.rows ? in.gates[i64(piece.first + i) * problem.value_heads + head] : float2{1.0f, 0.0f};
    };
    if (lane() < CHUNK) {
        float from_token = 1.0f, from_start = 1.0f;
        ROLLED for (int i = 0; i < CHUNK; ++i) {
            (i > token ? from_token : from_start) *= gate(i).x;
            decay[i][token] = i >= token ? from_token : 0.0f;
        }
        scores.from_start[token] = from_start, scores.to_end[token] = from_token;
        scores.strengths[token] = strength[token] = gate(token).y;
    }
    __syncwarp();

    HeadInputs inputs(problem, in, head);
    Vectors readers = in.du ? inputs.d_out : inputs.q, recallers = in.du ? inputs.du : inputs.k;
    Vectors writers = in.du ? inputs.w : inputs.k;
    ChannelDecays by_channel(problem, head, piece.first, piece.rows);
    Strip<CHUNK> reads, recalls;
    ROLLED for (int first = 0; first < writers.size; first += 16) {
        auto square = [&](const Vectors& vectors, ChannelDecays::Kind kind) {
            return Split::left([&](int i, int col) {
                float factor = in.du ? 1.0f : by_channel(kind, i, first + col);
                return i < piece.rows ? vectors(piece.first + i, first + col) * factor : 0.0f;
            });
        };
        Split right = square(writers, ChannelDecays::WRITING).transposed();
        add_product(reads, 0, square(readers, ChannelDecays::READING), right);
        add_product(recalls, 0, square(recallers, ChannelDecays::READING), right);
    }
    FOR_LANE(reads, f, at) {
        int i = reads.row(at), j = reads.col(f, at);
        float factor = decay[i][j] * (in.du ? strength[j] : 1.0f);
        scores.reads[i][j] = reads.values[f][at] * factor;
        float recall = j < i ? recalls.values[f][at] * factor * (in.du ? strength[i] : 1.0f) : 0.0f;
        // Only this lane reads decay[i][j], so A can take its place.
        scores.recalls[i][j] = decay[i][j] = recall;
    }
    if (in.du) return;
    __syncwarp();

    // Each lane finds one column of one inverse, by forward substitution.
    int which = lane() / CHUNK;
    float column[CHUNK];
    UNROLL for (int i = 0; i < CHUNK; ++i) {
        column[i] = i == token;
        UNROLL for (int j = 0; j < i; ++j) column[i] -= decay[i][j] * strength[which ? i : j] * column[j];
        scores.inverses[which][i][token] = column[i];
    }
}

// A chunk's vectors in shared memory, as [tokens, LONGEST_LINE].
struct SplitTile {
    using Half = Tile<CHUNK, LONGEST_LINE>;

    Half high, low;
};

// [the warp's 16 lines, a chunk's tokens]
using Lines = Strip<CHUNK>;

INLINE Lines scaled(Lines lines, const float* by_token, float factor = 1.0f) {
    FOR_LANE(lines, f, i) lines.values[f][i] *= by_token[lines.col(f, i)] * factor;
    return lines;
}

// sums += lines · matrix, or lines · matrixᵀ
template <bool TRANSPOSED>
INLINE void add_mixed(Lines& sums, const Lines& lines, const float (&matrix)[CHUNK][CHUNK], float factor = 1.0f) {
    auto value = [&](int n, int k) { return factor * (TRANSPOSED ? matrix[n][k] : matrix[k][n]); };
    add_product(sums, 0, Split::left(lines, 0), Split::left(value).transposed());
}

// A warp's lines of one head's state, on their way through a sequence.
struct Scan {
    const DeltaNet& problem;
    int sequence = blockIdx.x / problem.value_heads, head = blockIdx.x % problem.value_heads;
    // The current chunk's first row, and its number of tokens.
    int first = 0, tokens = 0;
    Strip<LONGEST_LINE> state;

    INLINE int line(int i) const { return warp() * 16 + Lines::row(i); }

    INLINE ChannelDecays by_channel() const { return {problem, head, first, tokens}; }

    // Calls `step(scores_index)` for each chunk, from the first or from the last.
    template <class Step>
    INLINE void run(bool is_reversed, Step step) {
        int start = problem.sequences.start(sequence), end = problem.sequences.start(sequence + 1);
        int chunks = pieces(end - start, CHUNK);
        ROLLED for (int done = 0; done < chunks; ++done) {
            first = start + (is_reversed ? chunks - 1 - done : done) * CHUNK, tokens = min(end - first, CHUNK);
            __syncthreads();
            step(scores_index(problem, sequence, first, head));
        }
    }

    // Copies the chunk's vectors to one of three tiles. The block must then synchronize.
    INLINE SplitTile stage(int number, const Vectors& vectors, ChannelDecays::Kind kind = ChannelDecays::NONE) const {
        __shared__ Chunk memory[3][2][SplitTile::Half::CHUNKS];
        SplitTile tile{{memory[number][0]}, {memory[number][1]}};
        int token = threadIdx.x / (LONGEST_LINE / 8), chunk = threadIdx.x % (LONGEST_LINE / 8);
        Split split;
        UNROLL for (int half = 0; half < 2; ++half) {
            int col = 8 * chunk + 4 * half;
            const float* from = vectors.values + i64(first + token) * vectors.stride + col;
            float4 four = token < tokens && col < vectors.size ? *reinterpret_cast<const float4*>(from) : float4{};
            auto factor = [&](int i) { return by_channel()(kind, token, col + i); };
            split.set(2 * half, four.x * factor(0), four.y * factor(1));
            split.set(2 * half + 1, four.z * factor(2), four.w * factor(3));
        }
        auto whole = [](const Square& s) { return Chunk{s.pairs[0], s.pairs[1], s.pairs[2], s.pairs[3]}; };
        *tile.high.at(token, chunk) = whole(split.high), *tile.low.at(token, chunk) = whole(split.low);
        return tile;
    }

    INLINE Lines load(const Vectors& vectors) const {
        Lines lines;
        FOR_LANE(lines, f, i) {
            lines.values[f][i] = lines.col(f, i) < tokens ? vectors(first + lines.col(f, i), line(i)) : 0.0f;
        }
        return lines;
    }

    // For lines that are channels.
    INLINE Lines decayed(Lines lines, ChannelDecays::Kind kind) const {
        if (by_channel()) FOR_LANE(lines, f, i) lines.values[f][i] *= by_channel()(kind, lines.col(f, i), line(i));
        return lines;
    }

    // Calls `write(vector, line, value)` for the first `size` lines, where `vector` indexes [rows, value_heads].
    template <class Write>
    INLINE void store(const Lines& lines, int size, Write write) const {
        FOR_LANE(lines, f, i) {
            int token = lines.col(f, i);
            if (token < tokens && line(i) < size) {
                write(i64(first + token) * problem.value_heads + head, line(i), lines.values[f][i]);
            }
        }
    }

    // state · tileᵀ
    INLINE Lines read(const SplitTile& tile) const {
        Lines sums;
        UNROLL for (int k = 0; k < LONGEST_LINE; k += 16) {
            Split right{tile.high.right_transposed(0, k), tile.low.right_transposed(0, k)};
            add_product(sums, 0, Split::left(state, k), right);
        }
        return sums;
    }

    // The channels are the state's lines, or its other axis.
    template <bool LINES_ARE_CHANNELS>
    INLINE void decay(const Scores& scores) {
        if (!by_channel()) {
            FOR_LANE(state, f, i) state.values[f][i] *= scores.from_start[CHUNK - 1];
            return;
        }
        FOR_LANE(state, f, i) {
            int channel = LINES_ARE_CHANNELS ? line(i) : state.col(f, i);
            state.values[f][i] *= by_channel()(ChannelDecays::FROM_START, CHUNK - 1, channel);
        }
    }

    // state += lines · tile
    INLINE void write(const Lines& lines, const SplitTile& tile) {
        Split left = Split::left(lines, 0);
        UNROLL for (int n = 0; n < LONGEST_LINE; n += 16) {
            add_product(state, n, left, {tile.high.right(0, n), tile.low.right(0, n)});
        }
    }
};

// The lines are the state's rows. Writes each token's output, or with `wants_w` its w.
KERNEL __launch_bounds__(THREADS) delta_chunk_forward(DeltaNet problem, Backward in, const Scores* all, Carried carried,
                                                      int wants_w, Output out) {
    Scan scan{problem};
    HeadInputs inputs(problem, in, scan.head);
    int size = problem.value_dim;
    float* stored = carried.states;
    if (stored) stored += (carried.slots(scan.sequence) * problem.value_heads + scan.head) * size * problem.key_dim;
    auto for_stored = [&](auto visit) {
        FOR_LANE(scan.state, f, i) {
            int col = scan.state.col(f, i);
            if (scan.line(i) < size && col < problem.key_dim) {
                visit(scan.state.values[f][i], stored[scan.line(i) * problem.key_dim + col]);
            }
        }
    };
    if (stored) for_stored([](float& value, float& in_memory) { value = in_memory; });
    scan.run(false, [&](i64 index) {
        const Scores& scores = all[index];
        SplitTile q = scan.stage(0, inputs.q, ChannelDecays::FROM_START);
        SplitTile k = scan.stage(1, inputs.k, ChannelDecays::FROM_START);
        SplitTile k_to_end = scan.by_channel() ? scan.stage(2, inputs.k, ChannelDecays::TO_END) : k;
        Lines unsolved = scan.load(inputs.v), w;
        __syncthreads();
        Lines recalled = scaled(scan.read(k), scores.from_start);
        FOR_LANE(unsolved, f, i) unsolved.values[f][i] -= recalled.values[f][i];
        add_mixed<true>(w, unsolved, scores.inverses[0]);
        Lines u = scaled(w, scores.strengths), result = w;
        if (!wants_w) {
            result = scaled(scan.read(q), scores.from_start);
            add_mixed<true>(result, u, scores.reads);
        }
        scan.store(result, size, [&](i64 vector, int line, float value) { out.add(vector * size + line, value); });
        scan.decay<false>(scores);
        scan.write(scaled(u, scores.to_end), k_to_end);
    });
    if (carried.advances) for_stored([](float& value, float& in_memory) { in_memory = value; });
}

// The lines are the rows of dS. du = (I + β A)⁻ᵀ (to_end ∘ K dSᵀ + Pᵀ d_out), and
// dS ← decay dS + (from_start ∘ d_out)ᵀ Q - (from_start ∘ β ∘ du)ᵀ K.
KERNEL __launch_bounds__(THREADS)
delta_chunk_backward_writes(DeltaNet problem, Backward in, const Scores* all, float* out) {
    Scan scan{problem};
    HeadInputs inputs(problem, in, scan.head);
    int size = problem.value_dim;
    scan.run(true, [&](i64 index) {
        const Scores& scores = all[index];
        SplitTile q = scan.stage(0, inputs.q, ChannelDecays::FROM_START);
        SplitTile k = scan.stage(1, inputs.k, ChannelDecays::FROM_START);
        SplitTile k_to_end = scan.by_channel() ? scan.stage(2, inputs.k, ChannelDecays::TO_END) : k;
        Lines d_out = scan.load(inputs.d_out), du;
        __syncthreads();
        Lines unsolved = scaled(scan.read(k_to_end), scores.to_end);
        add_mixed<false>(unsolved, d_out, scores.reads);
        add_mixed<false>(du, unsolved, scores.inverses[1]);
        scan.store(du, size, [&](i64 vector, int line, float value) { out[vector * size + line] = value; });
        scan.decay<false>(scores);
        scan.write(scaled(d_out, scores.from_start), q);
        scan.write(scaled(scaled(du, scores.strengths), scores.from_start, -1.0f), k);
    });
}

// Writes one of the three parts of `partials`, which `delta_backward_keys` describes.
INLINE void store_partial(const Scan& scan, Lines lines, const Lines& other_term, float* partials, int part) {
    FOR_LANE(lines, f, i) lines.values[f][i] += other_term.values[f][i];
    int size = scan.problem.key_dim;
    scan.store(lines, size, [&](i64 vector, int line, float value) {
        partials[(vector * 3 + part) * size + line] = value;
    });
}

// The lines are the columns of S. `all` has the scores of the backward pass.
KERNEL __launch_bounds__(THREADS)
delta_chunk_backward_reads(DeltaNet problem, Backward in, const Scores* all, float* partials) {
    Scan scan{problem};
    HeadInputs inputs(problem, in, scan.head);
    scan.run(false, [&](i64 index) {
        const Scores& scores = all[index];
        SplitTile d_out = scan.stage(0, inputs.d_out), du = scan.stage(1, inputs.du), w = scan.stage(2, inputs.w);
        Lines k = scan.load(inputs.k);
        __syncthreads();
        Lines writers = scan.decayed(k, ChannelDecays::WRITING), dq, dk;
        add_mixed<true>(dq, writers, scores.reads);
        Lines of_state = scan.decayed(scaled(scan.read(d_out), scores.from_start), ChannelDecays::FROM_START);
        store_partial(scan, of_state, scan.decayed(dq, ChannelDecays::READING), partials, 0);
        add_mixed<true>(dk, writers, scores.recalls, -1.0f);
        of_state = scaled(scaled(scan.read(du), scores.strengths), scores.from_start, -1.0f);
        of_state = scan.decayed(of_state, ChannelDecays::FROM_START);
        store_partial(scan, of_state, scan.decayed(dk, ChannelDecays::READING), partials, 1);
        scan.decay<true>(scores);
        scan.write(scan.decayed(scaled(scaled(k, scores.strengths), scores.to_end), ChannelDecays::TO_END), w);
    });
}

// The lines are the columns of dS. `all` has the scores of the backward pass.
KERNEL __launch_bounds__(THREADS)
delta_chunk_backward_keys(DeltaNet problem, Backward in, const Scores* all, float* partials) {
    Scan scan{problem};
    HeadInputs inputs(problem, in, scan.head);
    scan.run(true, [&](i64 index) {
        const Scores& scores = all[index];
        SplitTile d_out = scan.stage(0, inputs.d_out), du = scan.stage(1, inputs.du), w = scan.stage(2, inputs.w);
        Lines q = scan.load(inputs.q), k = scan.load(inputs.k);
        __syncthreads();
        Lines of_state = scaled(scaled(scan.read(w), scores.strengths), scores.to_end), dk;
        add_mixed<false>(dk, scan.decayed(q, ChannelDecays::READING), scores.reads);
        add_mixed<false>(dk, scan.decayed(k, ChannelDecays::READING), scores.recalls, -1.0f);
        of_state = scan.decayed(of_state, ChannelDecays::TO_END);
        store_partial(scan, of_state, scan.decayed(dk, ChannelDecays::WRITING), partials, 2);
        scan.decay<true>(scores);
        q = scan.decayed(q, ChannelDecays::FROM_START), k = scan.decayed(k, ChannelDecays::FROM_START);
        scan.write(scaled(q, scores.from_start), d_out);
        scan.write(scaled(scaled(k, scores.strengths), scores.from_start, -1.0f), du);
    });
}
