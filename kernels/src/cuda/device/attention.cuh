// An attention problem, as both the fused and the plain kernels see it.
//
// With P = softmax(scale · Q Kᵀ) and O = P V, the gradients are dV = Pᵀ dO, dQ = dS K and dK = dSᵀ Q, where
// dS = scale · P ∘ (dO Vᵀ - mean) and a query's mean is dO · O. One kernel sums dQ over the keys and another sums
// dK and dV over the queries, so that each value has one writer and the order of every sum is fixed.
#pragma once

#include "common.cuh"

// Consecutive keys or queries of a sequence. It is empty unless `start` is below `end`.
struct Interval {
    int start, end;

    INLINE bool contains(int at) const { return start <= at && at < end; }
};

// As in kernels/src/attention.rs. Without bits, every key is selected.
struct SelectedKeys {
    const u32* bits;
    FIELD int pool_size;
    FIELD int words;
    FIELD int queries;

    // Whether the query in this row attends to the key at this position. A tile may reach past the last of either.
    INLINE bool has(int query, int key) const {
        if (!bits) return true;
        int pool = key / pool_size;
        return bits[i64(min(query, queries - 1)) * words + min(pool / 32, words - 1)] >> pool % 32 & 1;
    }
};

// As `AttentionMask` in attention.rs. Without a window, `window` is the number of all keys.
struct Mask {
    FIELD int causal;
    FIELD int window;
    // [span_count, 2]: the first row and the end of each bidirectional span.
    const int* spans;
    FIELD int span_count;
    SelectedKeys selected;

    // The span that has this row of keys, or else the row alone.
    INLINE Interval span_of(int row) const {
        ROLLED for (int at = 0; at < span_count; ++at) {
            Interval span{spans[2 * at], spans[2 * at + 1]};
            if (span.contains(row)) return span;
        }
        return {row, row + 1};
    }
};

// One packed sequence. It has `keys` positions, of which the last `queries` have a query.
struct Sequence {
    int first_query, queries, first_key, keys;
    const Mask& mask;

    // The keys that the `query`-th query sees.
    INLINE Interval visible(int query) const {
        if (!mask.causal) return {0, keys};
        int position = keys - queries + query;
        return {max(position + 1 - mask.window, 0), min(mask.span_of(first_key + position).end - first_key, keys)};
    }

    // The queries that see the `key`-th key.
    INLINE Interval viewers(int key) const {
        if (!mask.causal) return {0, queries};
        int skipped = keys - queries, earliest = mask.span_of(first_key + key).start - first_key;
        return {max(earliest - skipped, 0), min(key + mask.window - skipped, queries)};
    }
};

struct Attention {
    Groups queries, keys;
    FIELD int heads;
    FIELD int kv_heads;
    FIELD int head_dim;
    FIELD float scale;
    Mask mask;

    // How many query heads share a head of keys.
    INLINE int sharing() const { return heads / kv_heads; }

    INLINE Sequence sequence(int index) const {
        int query = queries.start(index), key = keys.start(index);
        return {query, queries.start(index + 1) - query, key, keys.start(index + 1) - key, mask};
    }

    // The index of one head's vector among all the vectors in q, or in k and v.
    INLINE i64 query_vector(int row, int head) const { return i64(row) * heads + head; }
    INLINE i64 key_vector(int row, int kv_head) const { return i64(row) * kv_heads + kv_head; }
};
