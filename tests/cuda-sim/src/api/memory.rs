//! The driver's memory functions.

use std::ffi::{c_int, c_uint};

use super::device::check_device;
use super::pool::Heap;
use super::state::{Device, Library::Driver};
use super::{Handle, Out, Status, log, put};
use crate::error::ensure;
use crate::{Result, gb10};

/// The device's one pool, from which `cuMemAllocAsync` takes.
const POOL: Handle = 0x200;
const RELEASE_THRESHOLD: c_int = 4;
const RESERVED_MEM_HIGH: c_int = 6;

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetDefaultMemPool(pool: Out<Handle>, device: c_int) -> Status {
    cuDeviceGetMemPool(pool, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetMemPool(pool: Out<Handle>, device: c_int) -> Status {
    Driver.call("cuDeviceGetMemPool", |_| check_device(device).and_then(|()| put(pool, POOL)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolTrimTo(pool: Handle, bytes_to_keep: usize) -> Status {
    Driver.call("cuMemPoolTrimTo", |device| {
        ensure!(pool == POOL, Invalid, "it needs the device's pool");
        device.heaps.trim(bytes_to_keep);
        Ok(())
    })
}

/// The pool here keeps all that is freed, whatever its release threshold.
#[unsafe(no_mangle)]
extern "C" fn cuMemPoolSetAttribute(pool: Handle, attribute: c_int, value: Option<&u64>) -> Status {
    Driver.call("cuMemPoolSetAttribute", |_| {
        ensure!(attribute == RELEASE_THRESHOLD, Unsupported, "unknown attribute {attribute}");
        ensure!(pool == POOL && value.is_some(), Invalid, "it needs the device's pool and a value");
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolGetAttribute(pool: Handle, attribute: c_int, value: Out<u64>) -> Status {
    Driver.call("cuMemPoolGetAttribute", |device| {
        ensure!(attribute == RESERVED_MEM_HIGH, Unsupported, "unknown attribute {attribute}");
        ensure!(pool == POOL, Invalid, "it needs the device's pool");
        put(value, device.heaps.pool_peak as u64)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Status {
    Driver.call("cuMemGetInfo", |device| put(free, device.heaps.available()).and(put(total, gb10::memory_bytes())))
}

fn allocate(device: &mut Device, heap: Heap, bytes: usize) -> Result<u64> {
    device.heaps.take(heap, bytes, || device.memory.allocate(bytes))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, bytes: usize) -> Status {
    Driver.call("cuMemAlloc", |device| {
        ensure!(bytes > 0, Invalid, "it cannot allocate 0 bytes");
        put(address, allocate(device, Heap::Plain, bytes)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<u64>, bytes: usize, stream: Handle) -> Status {
    Driver.call("cuMemAllocAsync", |device| {
        device.check_stream(stream)?;
        put(address, if bytes == 0 { 0 } else { allocate(device, Heap::Pool, bytes)? })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    log::wait("cuMemFree");
    cuMemFreeAsync(address, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Status {
    Driver.call("cuMemFreeAsync", |device| {
        device.check_stream(stream)?;
        device.heaps.release(address);
        if address == 0 { Ok(()) } else { device.memory.free(address) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(host: Out<*mut u8>, bytes: usize, _flags: c_uint) -> Status {
    Driver.call("cuMemHostAlloc", |device| put(host, device.pinned.allocate(bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(host: *mut u8) -> Status {
    log::wait("cuMemFreeHost");
    Driver.call("cuMemFreeHost", |device| device.pinned.free(host))
}

/// The device memory that a copy or fill touches. For zero bytes, the address need not be valid.
fn device_bytes(device: &mut Device, address: u64, bytes: usize, stream: Handle) -> Result<&mut [u8]> {
    device.check_stream(stream)?;
    if bytes == 0 { Ok(&mut []) } else { device.memory.bytes_mut(address, bytes) }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: Handle) -> Status {
    Driver.call("cuMemsetD8Async", |device| device_bytes(device, address, bytes, stream).map(|data| data.fill(value)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(address: u64, value: u8, bytes: usize) -> Status {
    cuMemsetD8Async(address, value, bytes, 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle) -> Status {
    Driver.call("cuMemcpyHtoDAsync", |device| {
        device.pinned.start_copy(from, bytes)?;
        let to = device_bytes(device, to, bytes, stream)?;
        // SAFETY: the caller has that many bytes at `from`, and the host has no pointer into device memory.
        unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize) -> Status {
    log::wait("cuMemcpyHtoD");
    // SAFETY: the contract is the same.
    match unsafe { cuMemcpyHtoDAsync_v2(to, from, bytes, 0) } {
        0 => Driver.call("cuMemcpyHtoD", |device| device.pinned.wait_for_all()),
        failure => failure,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: Handle) -> Status {
    log::wait("cuMemcpyDtoH");
    Driver.call("cuMemcpyDtoHAsync", |device| {
        device.downloading.insert(std::thread::current().id());
        let from = device_bytes(device, from, bytes, stream)?;
        // SAFETY: the caller has room for that many bytes at `to`, and the host has no pointer into device memory.
        unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) -> Status {
    // SAFETY: the contract is the same.
    match unsafe { cuMemcpyDtoHAsync_v2(to, from, bytes, 0) } {
        0 => Driver.call("cuStreamSynchronize", |device| device.wait_for_all()),
        failure => failure,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) -> Status {
    Driver.call("cuMemcpyDtoDAsync", |device| {
        ensure!(to.abs_diff(from) >= bytes as u64, Fault, "the source and the destination overlap");
        let data = device_bytes(device, from, bytes, stream)?.to_vec();
        device_bytes(device, to, bytes, stream).map(|to| to.copy_from_slice(&data))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoD_v2(to: u64, from: u64, bytes: usize) -> Status {
    cuMemcpyDtoDAsync_v2(to, from, bytes, 0)
}
