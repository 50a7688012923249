//! The machine under this process: its device and its memory.

pub(crate) mod device;
pub(crate) mod memory;
pub(crate) mod monitor;
