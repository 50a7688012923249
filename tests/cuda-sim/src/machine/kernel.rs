//! A decoded kernel, and the rules for launching it.

use std::ops::Range;

use super::block::Runner;
use super::{Memory, POISON, Program, SharedLayout};
use crate::error::ensure;
use crate::{Result, gb10, parallel};

pub struct Kernel {
    pub(crate) name: String,
    pub(crate) program: Program,
    /// Where each parameter lies in the parameter space.
    pub(crate) parameters: Vec<Range<usize>>,
    pub(crate) max_threads: u32,
    pub(crate) required_block: Option<[u32; 3]>,
    pub(crate) shared: SharedLayout,
    pub(crate) dynamic_shared_start: usize,
    pub(crate) max_dynamic_shared: usize,
    /// Local memory per thread.
    pub(crate) frame_bytes: usize,
    /// Atomics on global memory make results depend on the order of the blocks, so the blocks then run one at a time.
    pub(crate) has_global_atomics: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// Dynamic shared memory.
    pub shared_bytes: usize,
}

impl Launch {
    pub(super) fn threads(&self) -> usize {
        self.block.iter().map(|&size| size as usize).product()
    }
}

impl Kernel {
    pub fn parameter_sizes(&self) -> impl Iterator<Item = usize> {
        self.parameters.iter().map(Range::len)
    }

    /// The opt-in that a block needs for more than 48 KB of shared memory.
    pub fn allow_dynamic_shared(&mut self, bytes: usize) -> Result {
        let name = &self.name;
        let fixed = self.shared.bytes();
        let limit = gb10::MAX_SHARED_BYTES;
        ensure!(
            bytes <= limit - fixed,
            Invalid,
            "kernel {name}: {fixed} + {bytes} bytes of shared memory exceed {limit}"
        );
        self.max_dynamic_shared = bytes;
        Ok(())
    }

    /// Runs the kernel to its end. `arguments` has the bytes of each parameter.
    pub fn launch(&self, memory: &mut Memory, launch: &Launch, arguments: &[&[u8]]) -> Result {
        let run = || {
            self.check(launch)?;
            let memory = &*memory;
            let parameters = &self.pack(arguments)?;
            let new_worker = || {
                let mut runner = Runner::new(self, launch, memory, parameters);
                move |block| runner.run(block)
            };
            let blocks = launch.grid.iter().map(|&size| u64::from(size)).product();
            match self.has_global_atomics {
                true => (0..blocks).try_for_each(new_worker()),
                false => parallel::for_each(blocks, new_worker),
            }
        };
        run().map_err(|error| error.at(format!("kernel {}", self.name)))
    }

    fn check(&self, launch: &Launch) -> Result {
        let &Launch { grid, block, shared_bytes } = launch;
        for (what, size, limit) in [("grid", grid, gb10::MAX_GRID), ("block", block, gb10::MAX_BLOCK)] {
            let fits = (0..3).all(|axis| (1..=limit[axis]).contains(&size[axis]));
            ensure!(fits, Invalid, "the {what} {size:?} is empty or exceeds {limit:?}");
        }
        let threads = launch.threads();
        let limit = self.max_threads;
        ensure!(threads <= limit as usize, Invalid, "{threads} threads per block exceed its bound of {limit}");
        let required = self.required_block.unwrap_or(block);
        ensure!(block == required, Invalid, "the block is {block:?}, but must be {required:?}");
        ensure!(
            shared_bytes <= self.max_dynamic_shared,
            Invalid,
            "{shared_bytes} bytes of dynamic shared memory exceed the {} it may use without cuFuncSetAttribute",
            self.max_dynamic_shared
        );
        Ok(())
    }

    fn pack(&self, arguments: &[&[u8]]) -> Result<Vec<u8>> {
        let sizes = arguments.iter().map(|argument| argument.len());
        ensure!(sizes.eq(self.parameter_sizes()), Invalid, "the arguments do not match its parameters");
        let mut packed = vec![POISON; self.parameters.last().map_or(0, |last| last.end)];
        for (range, argument) in self.parameters.iter().zip(arguments) {
            packed[range.clone()].copy_from_slice(argument);
        }
        Ok(packed)
    }
}
