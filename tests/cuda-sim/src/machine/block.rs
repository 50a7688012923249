//! Runs one block: each warp in turn up to the barrier, until all have exited.

use super::shared::Shared;
use super::warp::Stop;
use super::{ALL_LANES, Kernel, Lanes, Launch, Memory, POISON, Special, WARP_SIZE, Warp, lanes, mask_of};
use crate::Result;

/// What the warps of a block have in common.
pub(crate) struct Block<'a> {
    pub(super) global: &'a Memory,
    pub(crate) parameters: &'a [u8],
    pub(super) shared: Shared,
    /// The local memory of every thread.
    pub(super) local: Vec<u8>,
    pub(super) frame_bytes: usize,
    /// The warp that is running.
    pub(super) warp: usize,
    /// For `bar.red`: the votes cast for the coming barrier, and those for the last.
    pub(crate) votes: Votes,
    pub(crate) last_votes: Votes,
}

#[derive(Default)]
pub(crate) struct Votes {
    pub(crate) yes: u32,
    pub(crate) no: u32,
}

/// The state of one CPU core, which is reused for each block that the core runs.
pub(super) struct Runner<'a> {
    kernel: &'a Kernel,
    launch: &'a Launch,
    block: Block<'a>,
    warps: Vec<Warp>,
    /// For each warp, the x, y and z of its threads.
    threads: Vec<[Lanes<u32>; 3]>,
}

impl<'a> Runner<'a> {
    pub(super) fn new(kernel: &'a Kernel, launch: &'a Launch, global: &'a Memory, parameters: &'a [u8]) -> Self {
        let warps = launch.threads().div_ceil(WARP_SIZE);
        let dynamic = kernel.dynamic_shared_start..kernel.dynamic_shared_start + launch.shared_bytes;
        let block = Block {
            global,
            parameters,
            shared: Shared::new(&kernel.shared, dynamic),
            local: vec![POISON; warps * WARP_SIZE * kernel.frame_bytes],
            frame_bytes: kernel.frame_bytes,
            warp: 0,
            votes: Votes::default(),
            last_votes: Votes::default(),
        };
        let threads = |warp: usize| {
            let positions = lanes(|lane| position((warp * WARP_SIZE + lane) as u64, launch.block));
            [0, 1, 2].map(|axis| lanes(|lane| positions[lane][axis]))
        };
        let (threads, warps) = (0..warps).map(|warp| (threads(warp), Warp::new(&kernel.program))).unzip();
        Self { kernel, launch, block, warps, threads }
    }

    pub(super) fn run(&mut self, index: u64) -> Result {
        let position = position(index, self.launch.grid);
        self.block.shared.start_block();
        self.block.local.fill(POISON);
        let mut first_round = true;
        loop {
            let mut at_barrier = false;
            for warp in 0..self.warps.len() {
                if first_round {
                    self.start_warp(warp, position);
                }
                self.block.warp = warp;
                self.block.shared.start_turn(warp);
                let stop = self.warps[warp].run(&self.kernel.program.code, &mut self.block);
                at_barrier |=
                    stop.map_err(|error| error.at(format!("block {position:?}, warp {warp}")))? == Stop::Barrier;
            }
            if !at_barrier {
                return Ok(());
            }
            self.block.shared.pass_barrier();
            self.block.last_votes = std::mem::take(&mut self.block.votes);
            first_round = false;
        }
    }

    fn start_warp(&mut self, index: usize, block: [u32; 3]) {
        let warp = &mut self.warps[index];
        let launch = self.launch;
        warp.start(mask_of(|lane| index * WARP_SIZE + lane < launch.threads()));
        for &register in &self.kernel.program.undefined {
            warp.registers.write(register, ALL_LANES, [u32::from_ne_bytes([POISON; 4]); WARP_SIZE]);
        }
        for &(register, special) in &self.kernel.program.specials {
            let values = match special {
                Special::Thread(axis) => self.threads[index][axis],
                Special::BlockSize(axis) => [launch.block[axis]; WARP_SIZE],
                Special::Block(axis) => [block[axis]; WARP_SIZE],
                Special::GridSize(axis) => [launch.grid[axis]; WARP_SIZE],
                Special::Lane => lanes(|lane| lane as u32),
                Special::LaneMask(wanted) => {
                    lanes(|lane| mask_of(|other| wanted[(other.cmp(&lane) as isize + 1) as usize]))
                }
                Special::DynamicSharedBytes => [launch.shared_bytes as u32; WARP_SIZE],
            };
            warp.registers.write(register, ALL_LANES, values);
        }
    }
}

/// The x, y and z of a block in its grid or a thread in its block.
fn position(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    if index < x { [index as u32, 0, 0] } else { [index % x, index / x % y, index / (x * y)].map(|at| at as u32) }
}
