//! cuBLAS's products, and the arguments that it refuses.

use crate::driver::isolated;
use crate::ffi::*;

const F32: i32 = 0;
const BF16: i32 = 14;
const COMPUTE_32F: i32 = 68;
const INVALID_VALUE: Status = 7;
const EXECUTION_FAILED: Status = 13;
const NOT_SUPPORTED: Status = 15;

/// Sizes that end within a tile, with gaps between the columns and between the matrices.
const M: i32 = 37;
const N: i32 = 6;
const K: i32 = 9;
const LEADING: i32 = 40;
const STRIDE: i32 = 1601;

/// Small integers, so that every sum is exact.
fn values(seed: i32) -> Vec<f32> {
    (0..2 * STRIDE).map(|at| ((at + seed).pow(2) % 23 - 11) as f32).collect()
}

/// 2 op(A) op(B) + beta C, for a batch of two.
fn expected([op_a, op_b]: [i32; 2], beta: f32) -> Vec<f32> {
    let a = values(1);
    let b = values(2);
    let mut c = values(3);
    for (batch, row, column) in (0..2 * M * N).map(|index| (index / (M * N), index % M, index / M % N)) {
        let at =
            |op, row, column| (batch * STRIDE + [row + column * LEADING, column + row * LEADING][op as usize]) as usize;
        let sum: f32 = (0..K).map(|k| a[at(op_a, row, k)] * b[at(op_b, k, column)]).sum();
        c[at(0, row, column)] = 2.0 * sum + beta * c[at(0, row, column)];
    }
    c
}

#[test]
fn products_match_their_definition() {
    let handle = get(|handle| cublasCreate_v2(handle));
    let stride = STRIDE.into();
    for [op_a, op_b] in [[0, 0], [0, 1], [1, 0], [1, 1]] {
        let [a, b, c] = [1, 2, 3].map(|seed| upload(&values(seed)));
        let status = cublasSgemmStridedBatched(
            handle, op_a, op_b, M, N, K, &2.0, a, LEADING, stride, b, LEADING, stride, &0.0, c, LEADING, stride, 2,
        );
        assert_eq!((status, download(c, values(3).len())), (0, expected([op_a, op_b], 0.0)));

        let bf16 = |seed| values(seed).into_iter().map(|value| (value.to_bits() >> 16) as u16).collect::<Vec<_>>();
        let a = upload(&bf16(1));
        let b = upload(&bf16(2));
        let c = upload(&values(3));
        #[rustfmt::skip]
        let status = cublasGemmStridedBatchedEx(
            handle, op_a, op_b, M, N, K, &2.0, a, BF16, LEADING, stride, b, BF16, LEADING, stride, &0.5,
            c, F32, LEADING, stride, 2, COMPUTE_32F, -1,
        );
        assert_eq!((status, download(c, values(3).len())), (0, expected([op_a, op_b], 0.5)));
    }
}

#[test]
fn fresh_memory_is_read_unless_beta_is_zero() {
    let handle = get(|handle| cublasCreate_v2(handle));
    let a = upload(&[0x4040u16]);
    let results = [0.0, 1.0].map(|beta| {
        let c = allocate(2);
        assert_eq!(
            cublasGemmEx(handle, 0, 0, 1, 1, 1, &1.0, a, BF16, 1, a, BF16, 1, &beta, c, BF16, 1, COMPUTE_32F, -1),
            0
        );
        download::<u16>(c, 1)[0]
    });
    assert_eq!(results, [0x4110, 0x7fff]);
}

#[test]
fn documented_restrictions_hold() {
    let handle = get(|handle| cublasCreate_v2(handle));
    let a = allocate(256);
    let c = allocate(256);
    let sizes = |op_a, m, lda, ldb, ldc| cublasSgemm_v2(handle, op_a, 0, m, 2, 4, &1.0, a, lda, a, ldb, &0.0, c, ldc);
    assert_eq!([sizes(0, 3, 3, 4, 3), sizes(1, 3, 4, 4, 3), sizes(0, 0, 1, 4, 1)], [0; 3]);
    let short = [sizes(0, 3, 2, 4, 3), sizes(1, 3, 3, 4, 3), sizes(0, 3, 3, 3, 3), sizes(0, 3, 3, 4, 2)];
    assert_eq!(short, [INVALID_VALUE; 4]);
    assert_eq!([sizes(0, -1, 3, 4, 3), sizes(0, 0, 0, 4, 1), sizes(3, 3, 4, 4, 3)], [INVALID_VALUE; 3]);

    let types = |a, [a_type, b_type, c_type]: [i32; 3], compute| {
        cublasGemmEx(handle, 0, 0, 2, 2, 2, &1.0, a, a_type, 2, a, b_type, 2, &0.0, c, c_type, 2, compute, -1)
    };
    assert_eq!([types(a + 2, [BF16, BF16, F32], COMPUTE_32F), types(a + 2, [F32; 3], COMPUTE_32F)], [0, INVALID_VALUE]);
    let unlisted =
        [types(a, [BF16, F32, F32], COMPUTE_32F), types(a, [F32, F32, BF16], COMPUTE_32F), types(a, [BF16; 3], 64)];
    assert_eq!(unlisted, [NOT_SUPPORTED; 3]);

    let batch =
        |stride| cublasSgemmStridedBatched(handle, 0, 0, 2, 2, 2, &1.0, a, 2, 0, a, 2, 0, &0.0, c, 2, stride, 2);
    assert_eq!([batch(4), batch(3)], [0, INVALID_VALUE]);
}

#[test]
fn a_matrix_must_lie_in_its_allocation() {
    let output = isolated("", || {
        let handle = get(|handle| cublasCreate_v2(handle));
        let a = allocate(4 * 5);
        let c = allocate(4 * 4);
        let product = |lda| cublasSgemm_v2(handle, 0, 0, 2, 2, 2, &1.0, a, lda, a, 2, &0.0, c, 2);
        assert_eq!([product(3), product(4)], [0, EXECUTION_FAILED]);
    });
    assert!(output.is_none_or(|(_, errors)| errors.contains("cublasSgemm: A: out of bounds")));
}
