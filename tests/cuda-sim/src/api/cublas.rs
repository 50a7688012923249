//! cuBLAS: its handles, and matrix products that sum in single precision.

use std::ffi::c_int;

use super::state::Library::Cublas;
use super::{Handle, Out, Status, log, put};
use crate::Result;
use crate::error::{ensure, error};
use crate::gemm::{Element, Gemm, Matrix};

const REAL_32F: c_int = 0;
const REAL_16F: c_int = 2;
const REAL_16BF: c_int = 14;
const COMPUTE_32F: c_int = 68;
const COMPUTE_32F_PEDANTIC: c_int = 69;
const DEFAULT_ALGORITHM: c_int = -1;
const DEFAULT_TENSOR_ALGORITHM: c_int = 99;

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(handle: Out<Handle>) -> Status {
    Cublas.call("cublasCreate", |device| put(handle, device.cublas.insert(())))
}

#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(handle: Handle) -> Status {
    Cublas.call("cublasDestroy", |device| device.cublas.remove(handle))
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(handle: Handle, stream: Handle) -> Status {
    Cublas.call("cublasSetStream", |device| device.check_stream(stream).and(device.cublas.get(handle).map(drop)))
}

/// Products here always sum in `f32`, which is what the one mode that is known asks for.
#[unsafe(no_mangle)]
extern "C" fn cublasSetMathMode(handle: Handle, mode: c_int) -> Status {
    const DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;
    Cublas.call("cublasSetMathMode", |device| {
        ensure!(mode == DISALLOW_REDUCED_PRECISION_REDUCTION, Unsupported, "unknown math mode {mode}");
        device.cublas.get(handle).map(drop)
    })
}

/// A matrix as a call gives it: its address, data type, leading dimension and batch stride.
struct Operand(u64, c_int, c_int, i64);

/// The arguments of `cublasGemmStridedBatchedEx`, of which the other products are special cases.
struct Call<'a> {
    handle: Handle,
    operations: [c_int; 2],
    mnk: [c_int; 3],
    scalars: [Option<&'a f32>; 2],
    operands: [Operand; 3],
    batches: c_int,
    compute: c_int,
    algorithm: c_int,
}

impl Call<'_> {
    fn run(self, name: &str) -> Status {
        Cublas.call(name, |device| {
            let [m, n, k] = self.mnk;
            let batches = self.batches;
            log::line(format_args!("cublas {name} m={m} n={n} k={k} batch={batches}"));
            device.cublas.get(self.handle)?;
            self.gemm()?.run(&mut device.memory)
        })
    }

    fn gemm(&self) -> Result<Gemm> {
        let &Self { compute, algorithm, .. } = self;
        ensure!(matches!(compute, COMPUTE_32F | COMPUTE_32F_PEDANTIC), Unsupported, "compute type {compute}");
        ensure!(
            matches!(algorithm, DEFAULT_ALGORITHM | DEFAULT_TENSOR_ALGORITHM),
            Unsupported,
            "algorithm {algorithm}"
        );
        let [Some(&alpha), Some(&beta)] = self.scalars else { return Err(error!(Invalid, "alpha or beta is null")) };
        let [m, n, k] = [size(self.mnk[0])?, size(self.mnk[1])?, size(self.mnk[2])?];
        let a = self.operands[0].matrix(self.operations[0], [m, k])?;
        let b = self.operands[1].matrix(self.operations[1], [k, n])?;
        let c = self.operands[2].matrix(0, [m, n])?;
        let types = [a.element, b.element, c.element];
        let is_listed = a.element == b.element && [a.element, Element::F32].contains(&c.element);
        ensure!(is_listed, Unsupported, "cuBLAS has no product with A, B and C of {types:?}");
        Ok(Gemm { a, b, c, alpha, beta, batches: size(self.batches)? })
    }
}

fn size(value: c_int) -> Result<usize> {
    value.try_into().map_err(|_| error!(Invalid, "a size is negative: {value}"))
}

impl Operand {
    fn matrix(&self, operation: c_int, shape: [usize; 2]) -> Result<Matrix> {
        let &Self(address, data_type, leading, stride) = self;
        ensure!(matches!(operation, 0..=2), Invalid, "unknown operation {operation}");
        let element = match data_type {
            REAL_32F => Element::F32,
            REAL_16F => Element::F16,
            REAL_16BF => Element::Bf16,
            _ => return Err(error!(Unsupported, "data type {data_type}")),
        };
        Ok(Matrix { address, element, transposed: operation != 0, shape, leading: size(leading)?, stride })
    }
}

#[rustfmt::skip]
#[unsafe(no_mangle)]
extern "C" fn cublasGemmStridedBatchedEx(
    handle: Handle, op_a: c_int, op_b: c_int, m: c_int, n: c_int, k: c_int, alpha: Option<&f32>,
    a: u64, a_type: c_int, lda: c_int, stride_a: i64,
    b: u64, b_type: c_int, ldb: c_int, stride_b: i64, beta: Option<&f32>,
    c: u64, c_type: c_int, ldc: c_int, stride_c: i64, batches: c_int, compute: c_int, algorithm: c_int,
) -> Status {
    let operations = [op_a, op_b];
    let mnk = [m, n, k];
    let scalars = [alpha, beta];
    let operands =
        [Operand(a, a_type, lda, stride_a), Operand(b, b_type, ldb, stride_b), Operand(c, c_type, ldc, stride_c)];
    Call { handle, operations, mnk, scalars, operands, batches, compute, algorithm }.run("cublasGemmStridedBatchedEx")
}

#[rustfmt::skip]
#[unsafe(no_mangle)]
extern "C" fn cublasGemmEx(
    handle: Handle, op_a: c_int, op_b: c_int, m: c_int, n: c_int, k: c_int, alpha: Option<&f32>,
    a: u64, a_type: c_int, lda: c_int,
    b: u64, b_type: c_int, ldb: c_int, beta: Option<&f32>,
    c: u64, c_type: c_int, ldc: c_int, compute: c_int, algorithm: c_int,
) -> Status {
    let operations = [op_a, op_b];
    let mnk = [m, n, k];
    let scalars = [alpha, beta];
    let operands = [Operand(a, a_type, lda, 0), Operand(b, b_type, ldb, 0), Operand(c, c_type, ldc, 0)];
    Call { handle, operations, mnk, scalars, operands, batches: 1, compute, algorithm }.run("cublasGemmEx")
}

#[rustfmt::skip]
#[unsafe(no_mangle)]
extern "C" fn cublasSgemmStridedBatched(
    handle: Handle, op_a: c_int, op_b: c_int, m: c_int, n: c_int, k: c_int, alpha: Option<&f32>,
    a: u64, lda: c_int, stride_a: i64,
    b: u64, ldb: c_int, stride_b: i64, beta: Option<&f32>,
    c: u64, ldc: c_int, stride_c: i64, batches: c_int,
) -> Status {
    let operations = [op_a, op_b];
    let mnk = [m, n, k];
    let scalars = [alpha, beta];
    let operands =
        [Operand(a, REAL_32F, lda, stride_a), Operand(b, REAL_32F, ldb, stride_b), Operand(c, REAL_32F, ldc, stride_c)];
    Call { handle, operations, mnk, scalars, operands, batches, compute: COMPUTE_32F, algorithm: DEFAULT_ALGORITHM }
        .run("cublasSgemmStridedBatched")
}

#[rustfmt::skip]
#[unsafe(no_mangle)]
extern "C" fn cublasSgemm_v2(
    handle: Handle, op_a: c_int, op_b: c_int, m: c_int, n: c_int, k: c_int, alpha: Option<&f32>,
    a: u64, lda: c_int, b: u64, ldb: c_int, beta: Option<&f32>, c: u64, ldc: c_int,
) -> Status {
    let operations = [op_a, op_b];
    let mnk = [m, n, k];
    let scalars = [alpha, beta];
    let operands = [Operand(a, REAL_32F, lda, 0), Operand(b, REAL_32F, ldb, 0), Operand(c, REAL_32F, ldc, 0)];
    Call { handle, operations, mnk, scalars, operands, batches: 1, compute: COMPUTE_32F, algorithm: DEFAULT_ALGORITHM }
        .run("cublasSgemm")
}
