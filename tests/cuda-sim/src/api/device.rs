//! The driver's device, context and error functions.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint};

use super::state::Library::Driver;
use super::{Handle, Out, Status, log, put};
use crate::error::{ensure, error};
use crate::{Result, gb10};

const PRIMARY_CONTEXT: Handle = 0x100;
const NO_DEVICE: Status = 100;

thread_local! {
    static CURRENT_CONTEXT: Cell<Handle> = const { Cell::new(0) };
}

pub(super) fn check_device(device: c_int) -> Result {
    ensure!(device == 0, Invalid, "there is no device {device}");
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: c_uint) -> Status {
    let is_hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| list.split(',').next() != Some("0"));
    if is_hidden { NO_DEVICE } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> Status {
    Driver.call("cuDriverGetVersion", |_| put(version, gb10::driver_version()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<c_int>) -> Status {
    Driver.call("cuDeviceGetCount", |_| put(count, 1))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) -> Status {
    Driver.call("cuDeviceGet", |_| check_device(ordinal).and_then(|()| put(device, ordinal)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, capacity: c_int, device: c_int) -> Status {
    Driver.call("cuDeviceGetName", |_| {
        check_device(device)?;
        ensure!(capacity > 0 && !name.is_null(), Invalid, "there is no room for the name");
        let text = format!("{:.1$}\0", gb10::NAME, capacity as usize - 1);
        // SAFETY: the caller has `capacity` bytes there, and the text was cut to fit.
        unsafe { name.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: c_int) -> Status {
    Driver.call("cuDeviceTotalMem", |_| check_device(device).and_then(|()| put(bytes, gb10::memory_bytes())))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<u32>, attribute: c_int, device: c_int) -> Status {
    Driver.call("cuDeviceGetAttribute", |_| {
        check_device(device)?;
        let known = match attribute {
            1 => gb10::MAX_THREADS,
            2..=4 => gb10::MAX_BLOCK[attribute as usize - 2],
            5..=7 => gb10::MAX_GRID[attribute as usize - 5],
            8 => gb10::DEFAULT_SHARED_BYTES as u32,
            10 => 32, // WARP_SIZE
            16 => gb10::MULTIPROCESSORS,
            18 | 41 | 115 => 1, // INTEGRATED, UNIFIED_ADDRESSING, MEMORY_POOLS_SUPPORTED
            75 => gb10::compute_capability() / 10,
            76 => gb10::compute_capability() % 10,
            81 => (gb10::MAX_SHARED_BYTES + gb10::RESERVED_SHARED_BYTES) as u32, // per multiprocessor
            97 => gb10::MAX_SHARED_BYTES as u32,
            _ => return Err(error!(Unsupported, "unknown attribute {attribute}")),
        };
        put(value, known)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: c_int) -> Status {
    Driver.call("cuDevicePrimaryCtxRetain", |_| check_device(device).and_then(|()| put(context, PRIMARY_CONTEXT)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> Status {
    Driver.call("cuDevicePrimaryCtxRelease", |_| check_device(device))
}

/// Works after a fault, as it asks nothing of the device.
#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Status {
    put(context, CURRENT_CONTEXT.get()).is_err().into()
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    Driver.call("cuCtxSetCurrent", |_| {
        ensure!(matches!(context, 0 | PRIMARY_CONTEXT), Invalid, "{context:#x} is not a context");
        CURRENT_CONTEXT.set(context);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    log::wait("cuCtxSynchronize");
    Driver.call("cuCtxSynchronize", |device| device.wait_for_all())
}

/// Works after a fault, which is when it is needed.
#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: Status, name: Out<*const c_char>) -> Status {
    let text: &CStr = match status {
        0 => c"CUDA_SUCCESS",
        1 => c"CUDA_ERROR_INVALID_VALUE",
        2 => c"CUDA_ERROR_OUT_OF_MEMORY",
        NO_DEVICE => c"CUDA_ERROR_NO_DEVICE",
        500 => c"CUDA_ERROR_NOT_FOUND",
        719 => c"CUDA_ERROR_LAUNCH_FAILED",
        801 => c"CUDA_ERROR_NOT_SUPPORTED",
        _ => c"CUDA_ERROR_UNKNOWN",
    };
    put(name, text.as_ptr()).is_err().into()
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(_status: Status, text: Out<*const c_char>) -> Status {
    put(text, c"see the line from cuda-sim on standard error".as_ptr()).is_err().into()
}
