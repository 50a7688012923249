//! The driver's modules, functions and launches.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_uint};

use super::state::Library::Driver;
use super::{Handle, Out, Status, log, put};
use crate::error::{ensure, error};
use crate::{Launch, Module, Result};

const NO_BINARY_FOR_GPU: Status = 209;

const MAX_THREADS_PER_BLOCK: c_int = 0;
const SHARED_SIZE_BYTES: c_int = 1;
const MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;
const PREFERRED_SHARED_MEMORY_CARVEOUT: c_int = 9;

/// # Safety
/// `text` is null, or ends with a zero byte and outlives the result.
unsafe fn string<'a>(text: *const c_char) -> Result<&'a str> {
    ensure!(!text.is_null(), Invalid, "a string is null");
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(text) }.to_str().map_err(|_| error!(Unsupported, "a string is not UTF-8"))
}

/// Whether `variable`, a list with commas, has a part of this kernel's name.
fn is_listed(variable: &str, name: &str) -> bool {
    let parts = std::env::var(variable).unwrap_or_default();
    parts.split(',').any(|part| !part.is_empty() && name.contains(part))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) -> Status {
    // SAFETY: PTX ends with a zero byte, and a cubin has one in its header.
    if !image.is_null() && unsafe { CStr::from_ptr(image) }.to_bytes().starts_with(b"\x7fELF") {
        log::line(format_args!("module cubin, refused"));
        return NO_BINARY_FOR_GPU;
    }
    Driver.call("cuModuleLoadData", |device| {
        // SAFETY: as above.
        let text = unsafe { string(image) }?;
        let loaded = Module::load(text, &mut device.memory)?;
        if let Some(target) = text.lines().find_map(|line| line.strip_prefix(".target ")) {
            log::line(format_args!("module PTX for {target}"));
        }
        put(module, device.modules.insert((loaded, BTreeMap::new())))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Status {
    Driver.call("cuModuleUnload", |device| {
        let (module, functions) = device.modules.remove(module)?;
        functions.into_values().try_for_each(|function| device.functions.remove(function).map(drop))?;
        module.unload(&mut device.memory)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) -> Status {
    Driver.call("cuModuleGetFunction", |device| {
        // SAFETY: the caller passes a C string.
        let name = unsafe { string(name) }?;
        let (module, functions) = device.modules.get(module)?;
        if !functions.contains_key(name) {
            let kernel =
                if is_listed("CUDA_SIM_BREAK", name) { module.broken_kernel(name) } else { module.kernel(name) }?;
            functions.insert(name.to_owned(), device.functions.insert(kernel));
        }
        put(function, functions[name])
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetGlobal_v2(
    address: Out<u64>,
    bytes: Out<usize>,
    module: Handle,
    name: *const c_char,
) -> Status {
    Driver.call("cuModuleGetGlobal", |device| {
        // SAFETY: the caller passes a C string.
        let variable = device.modules.get(module)?.0.variable(unsafe { string(name) }?)?;
        // Either result may be left out.
        address.map(|address| address.write(variable.0));
        bytes.map(|bytes| bytes.write(variable.1));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(value: Out<c_int>, attribute: c_int, function: Handle) -> Status {
    Driver.call("cuFuncGetAttribute", |device| {
        let kernel = device.functions.get(function)?;
        match attribute {
            MAX_THREADS_PER_BLOCK => put(value, kernel.max_threads as c_int),
            SHARED_SIZE_BYTES => put(value, kernel.shared.bytes() as c_int),
            MAX_DYNAMIC_SHARED_SIZE_BYTES => put(value, kernel.max_dynamic_shared as c_int),
            _ => Err(error!(Unsupported, "kernel {}: unknown attribute {attribute}", kernel.name)),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: c_int, value: c_int) -> Status {
    Driver.call("cuFuncSetAttribute", |device| {
        let kernel = device.functions.get(function)?;
        match (attribute, value) {
            (MAX_DYNAMIC_SHARED_SIZE_BYTES, 0..) => kernel.allow_dynamic_shared(value as usize),
            (PREFERRED_SHARED_MEMORY_CARVEOUT, -1..=100) => Ok(()),
            _ => Err(error!(Unsupported, "kernel {}: attribute {attribute} cannot be {value}", kernel.name)),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    shared_bytes: c_uint,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const *const u8,
) -> Status {
    Driver.launch("cuLaunchKernel", |device| {
        device.check_stream(stream)?;
        let kernel = device.functions.get(function)?;
        let name = &kernel.name;
        ensure!(extra.is_null(), Unsupported, "kernel {name}: arguments in `extra`");
        ensure!(!arguments.is_null() || kernel.parameters.is_empty(), Invalid, "kernel {name}: no arguments");
        log::line(format_args!(
            "launch {name} grid={grid_x},{grid_y},{grid_z} block={block_x},{block_y},{block_z} shared={shared_bytes}"
        ));
        ensure!(!is_listed("CUDA_SIM_FAULT", name), Fault, "a fault that CUDA_SIM_FAULT asks for");
        // SAFETY: the caller passes a pointer for each of the kernel's parameters, to a value of its size.
        let argument = |(index, bytes)| unsafe { std::slice::from_raw_parts(*arguments.add(index), bytes) };
        let arguments: Vec<_> = kernel.parameter_sizes().enumerate().map(argument).collect();
        let grid = [grid_x, grid_y, grid_z];
        let block = [block_x, block_y, block_z];
        kernel.launch(&mut device.memory, &Launch { grid, block, shared_bytes: shared_bytes as usize }, &arguments)
    })
}
