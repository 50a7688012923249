//! The C functions as NVIDIA's headers declare them, and safe ways to call those that take buffers.

use std::ffi::{CStr, c_char};
use std::ptr::null;

use bytemuck::Pod;
use cuda_sim as _;

pub(crate) type Status = i32;
pub(crate) type Handle = usize;

#[rustfmt::skip]
unsafe extern "C" {
    pub(crate) safe fn cuDeviceGetAttribute(value: &mut i32, attribute: i32, device: i32) -> Status;
    pub(crate) safe fn cuDeviceGetMemPool(pool: &mut Handle, device: i32) -> Status;
    pub(crate) safe fn cuMemPoolSetAttribute(pool: Handle, attribute: i32, value: &u64) -> Status;
    pub(crate) safe fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) -> Status;
    pub(crate) safe fn cuMemPoolTrimTo(pool: Handle, bytes_to_keep: usize) -> Status;
    pub(crate) safe fn cuMemAlloc_v2(address: &mut u64, bytes: usize) -> Status;
    pub(crate) safe fn cuMemAllocAsync(address: &mut u64, bytes: usize, stream: Handle) -> Status;
    pub(crate) safe fn cuMemFreeAsync(address: u64, stream: Handle) -> Status;
    pub(crate) safe fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: Handle) -> Status;
    pub(crate) safe fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) -> Status;
    pub(crate) safe fn cuStreamSynchronize(stream: Handle) -> Status;
    pub(crate) safe fn cuEventCreate(event: &mut Handle, flags: u32) -> Status;
    pub(crate) safe fn cuEventRecord(event: Handle, stream: Handle) -> Status;
    pub(crate) safe fn cuEventSynchronize(event: Handle) -> Status;
    pub(crate) safe fn cuEventDestroy_v2(event: Handle) -> Status;
    pub(crate) safe fn cuFuncSetAttribute(function: Handle, attribute: i32, value: i32) -> Status;
    pub(crate) safe fn cublasCreate_v2(handle: &mut Handle) -> Status;
    pub(crate) safe fn cublasGemmStridedBatchedEx(
        handle: Handle, op_a: i32, op_b: i32, m: i32, n: i32, k: i32, alpha: &f32,
        a: u64, a_type: i32, lda: i32, stride_a: i64, b: u64, b_type: i32, ldb: i32, stride_b: i64, beta: &f32,
        c: u64, c_type: i32, ldc: i32, stride_c: i64, batches: i32, compute: i32, algorithm: i32,
    ) -> Status;
    pub(crate) safe fn cublasGemmEx(
        handle: Handle, op_a: i32, op_b: i32, m: i32, n: i32, k: i32, alpha: &f32,
        a: u64, a_type: i32, lda: i32, b: u64, b_type: i32, ldb: i32, beta: &f32,
        c: u64, c_type: i32, ldc: i32, compute: i32, algorithm: i32,
    ) -> Status;
    pub(crate) safe fn cublasSgemm_v2(
        handle: Handle, op_a: i32, op_b: i32, m: i32, n: i32, k: i32, alpha: &f32,
        a: u64, lda: i32, b: u64, ldb: i32, beta: &f32, c: u64, ldc: i32,
    ) -> Status;
    pub(crate) safe fn cublasSgemmStridedBatched(
        handle: Handle, op_a: i32, op_b: i32, m: i32, n: i32, k: i32, alpha: &f32, a: u64, lda: i32, stride_a: i64,
        b: u64, ldb: i32, stride_b: i64, beta: &f32, c: u64, ldc: i32, stride_c: i64, batches: i32,
    ) -> Status;

    fn cuMemHostAlloc(host: &mut *mut u8, bytes: usize, flags: u32) -> Status;
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle) -> Status;
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: Handle) -> Status;
    fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) -> Status;
    fn cuModuleLoadData(module: &mut Handle, image: *const c_char) -> Status;
    fn cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char) -> Status;
    fn cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, arguments: *const *const u64, extra: *const *const u8,
    ) -> Status;
}

/// The value that a successful call gives through its first argument.
#[track_caller]
pub(crate) fn get<T: Default>(call: impl FnOnce(&mut T) -> Status) -> T {
    let mut value = T::default();
    assert_eq!(call(&mut value), 0);
    value
}

pub(crate) fn allocate(bytes: usize) -> u64 {
    get(|address| cuMemAllocAsync(address, bytes, 0))
}

pub(crate) fn upload<T: Pod>(values: &[T]) -> u64 {
    let address = allocate(size_of_val(values));
    // SAFETY: the slice has that many bytes.
    assert_eq!(unsafe { cuMemcpyHtoDAsync_v2(address, values.as_ptr().cast(), size_of_val(values), 0) }, 0);
    address
}

pub(crate) fn download<T: Pod>(address: u64, count: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); count];
    // SAFETY: the vector has that many bytes, and any are valid.
    assert_eq!(unsafe { cuMemcpyDtoH_v2(values.as_mut_ptr().cast(), address, count * size_of::<T>()) }, 0);
    values
}

pub(crate) fn start_download(to: &mut u8, address: u64) -> Status {
    // SAFETY: there is room for one byte.
    unsafe { cuMemcpyDtoHAsync_v2(to, address, 1, 0) }
}

/// One byte of pinned memory. The closure sets it and starts to copy it to the device.
pub(crate) fn staging_buffer() -> impl Fn(u8, u64) -> Status {
    // SAFETY: the only pointer is to the result.
    let host = get(|host| unsafe { cuMemHostAlloc(host, 1, 0) });
    // SAFETY: the byte is never freed.
    move |value, to| unsafe {
        host.write(value);
        cuMemcpyHtoDAsync_v2(to, host, 1, 0)
    }
}

/// A kernel that stores 4 at its one parameter.
pub(crate) fn store_four(name: &CStr) -> Handle {
    let entry = name.to_str().unwrap();
    let ptx = format!(".entry {entry}(.param .u64 to) {{ .reg .b64 d; ld.param.u64 d, [to]; st.f32 [d], 4.0; }}\0");
    // SAFETY: the text ends with a zero byte.
    let module = get(|module| unsafe { cuModuleLoadData(module, ptx.as_ptr().cast()) });
    // SAFETY: so does the name.
    get(|function| unsafe { cuModuleGetFunction(function, module, name.as_ptr()) })
}

pub(crate) fn launch(function: Handle, shared_bytes: u32, address: u64) -> Status {
    // SAFETY: the only kernel here has one parameter of eight bytes.
    unsafe { cuLaunchKernel(function, 1, 2, 1, 8, 1, 3, shared_bytes, 0, [&raw const address].as_ptr(), null()) }
}
