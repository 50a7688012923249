//! The C functions of CUDA's libraries. Each has the contract that NVIDIA documents for it.
//!
//! Every call does its work before it returns, so there is in effect one stream. A pointer to one value is
//! declared as an `Option<&mut _>`, which has the same ABI and leaves `unsafe` to the buffers.

#![allow(non_snake_case)]

mod cublas;
mod device;
mod launch;
mod log;
mod memory;
mod pinned;
mod pool;
mod state;
mod stream;

use std::ffi::c_int;
use std::mem::MaybeUninit;

use crate::Result;
use crate::error::error;

type Status = c_int;
/// A context, stream, event, module, function or library handle: a number, which nothing dereferences.
type Handle = usize;
/// Where the caller wants a result.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or_else(|| error!(Invalid, "the pointer for a result is null"))?.write(value);
    Ok(())
}
