// Dropout's mask, computed where it is needed. The hash is that of the host's `Dropout::factor`.
#pragma once

#include "common.cuh"

// Without `row_keys` there is no dropout, and `scale` is one.
struct Dropout {
    const u64* row_keys;
    u64 module_key;
    FIELD u32 threshold;
    // The factor for the values that are kept.
    FIELD float scale;

    INLINE u64 key(i64 row) const { return row_keys ? row_keys[row] ^ module_key : 0; }

    INLINE bool keeps(u64 key, int col) const {
        return scramble(scramble(u32(key) ^ col) ^ u32(key >> 32)) >= threshold;
    }

    // Zeroes whichever of the two bf16 values at `col` and `col + 1` are dropped. The caller applies `scale`.
    INLINE u32 mask_pair(u64 key, int col, u32 pair) const {
        return pair & ((keeps(key, col) ? 0xffff : 0) | (keeps(key, col + 1) ? 0xffff0000 : 0));
    }

private:
    static INLINE u32 scramble(u32 bits) {
        bits = (bits ^ bits >> 16) * 0x85ebca6b;
        bits = (bits ^ bits >> 13) * 0xc2b2ae35;
        return bits ^ bits >> 16;
    }
};
