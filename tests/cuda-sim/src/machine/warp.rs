//! Runs one warp up to its next barrier.
//!
//! Lanes that diverge form separate paths. The path furthest behind in the code runs first, so paths join where they
//! meet. A path that reaches a `.sync` instruction early waits there while the others run.

use super::copies::Copies;
use super::registers::Registers;
use super::{ALL_LANES, Action, Block, Instruction, Mask, Members, Program, each_lane, lanes, mask_of};
use crate::Result;
use crate::error::{ensure, error};

/// A warp that branches this often is taken to be stuck, as it is when a loop's bound is poison.
const MAX_BRANCHES: u32 = 1 << 24;

pub(crate) struct Warp {
    pub(crate) registers: Registers,
    pub(crate) copies: Copies,
    /// The diverged paths, sorted by their position in the code. No two are at the same instruction.
    paths: Vec<Path>,
    alive: Mask,
    branches: u32,
}

struct Path {
    next: usize,
    lanes: Mask,
    waiting: bool,
}

#[derive(PartialEq)]
pub(super) enum Stop {
    Barrier,
    Exited,
}

impl Warp {
    pub(super) fn new(program: &Program) -> Self {
        let mut registers = Registers::new(program.rows);
        for &(register, wide, bits) in &program.constants {
            match wide {
                true => registers.write(register, ALL_LANES, lanes(|_| bits)),
                false => registers.write(register, ALL_LANES, lanes(|_| bits as u32)),
            }
        }
        Self { registers, copies: Copies::default(), paths: Vec::new(), alive: 0, branches: 0 }
    }

    pub(super) fn start(&mut self, threads: Mask) {
        self.copies.clear();
        self.paths.clear();
        self.park(0, threads, false);
        (self.alive, self.branches) = (threads, 0);
    }

    pub(super) fn run(&mut self, code: &[Instruction], block: &mut Block) -> Result<Stop> {
        while let Some(index) = self.paths.iter().position(|path| !path.waiting) {
            let Path { mut next, lanes, .. } = self.paths.remove(index);
            let join = self.paths.get(index).map_or(code.len(), |path| path.next);
            let stop = self.follow(&code[..join], &mut next, lanes, block);
            if let Some(stop) = stop.map_err(|error| error.at(format!("PTX line {}", code[next].line)))? {
                return Ok(stop);
            }
        }
        let waits =
            self.paths.iter().map(|path| format!("lanes {:#010x} at PTX line {}", path.lanes, code[path.next].line));
        ensure!(self.paths.is_empty(), Fault, "deadlock: {} wait for each other", waits.collect::<Vec<_>>().join(", "));
        Ok(Stop::Exited)
    }

    /// Runs one path until it splits, waits or reaches the end of `code`, and parks what is left of it.
    #[inline(always)]
    fn follow(&mut self, code: &[Instruction], at: &mut usize, lanes: Mask, block: &mut Block) -> Result<Option<Stop>> {
        while let Some(instruction) = code.get(*at) {
            let active = match instruction.guard {
                None => lanes,
                Some(guard) => lanes & (self.registers.mask(guard.predicate) ^ if guard.negated { !0 } else { 0 }),
            };
            match &instruction.action {
                _ if active == 0 => {}
                Action::Run(operation) => operation(self, block, &instruction.args, active)?,
                Action::Together(members, operation) if self.all_arrived(*members, instruction, active)? => {
                    operation(self, block, &instruction.args, active)?;
                }
                Action::Barrier if active == self.alive => {
                    self.park(*at + 1, lanes, false);
                    return Ok(Some(Stop::Barrier));
                }
                &Action::Branch(target) if active == lanes && self.paths.is_empty() => {
                    self.count_branch()?;
                    *at = target;
                    continue;
                }
                action => {
                    self.split(action, *at, lanes, active)?;
                    return Ok(None);
                }
            }
            *at += 1;
        }
        self.park(*at, lanes, false);
        Ok(None)
    }

    /// The active lanes branch, exit or wait, and the others go on.
    fn split(&mut self, action: &Action, at: usize, lanes: Mask, active: Mask) -> Result {
        self.park(at + 1, lanes & !active, false);
        match *action {
            Action::Branch(target) => {
                self.count_branch()?;
                self.park(target, active, false);
            }
            Action::Exit => {
                self.alive &= !active;
                // These may have been the lanes that a path was waiting for.
                self.paths.iter_mut().for_each(|path| path.waiting = false);
            }
            _ => self.park(at, active, true),
        }
        Ok(())
    }

    fn park(&mut self, next: usize, lanes: Mask, waiting: bool) {
        match self.paths.binary_search_by_key(&next, |path| path.next) {
            _ if lanes == 0 => {}
            Ok(index) => self.paths[index] = Path { next, lanes: self.paths[index].lanes | lanes, waiting: false },
            Err(index) => self.paths.insert(index, Path { next, lanes, waiting }),
        }
    }

    fn all_arrived(&self, members: Members, instruction: &Instruction, active: Mask) -> Result<bool> {
        let Members::Named(index) = members else { return Ok(active == self.alive) };
        let masks = self.registers.read::<Mask>(instruction.args[usize::from(index)]);
        if active == self.alive && masks.iter().fold(ALL_LANES, |common, mask| common & mask) == ALL_LANES {
            return Ok(true);
        }
        if let Some(lane) = each_lane(active & mask_of(|lane| masks[lane] & (1 << lane) == 0)).next() {
            return Err(error!(Fault, "lane {lane} is not in its own member mask {:#010x}", masks[lane]));
        }
        Ok(active & mask_of(|lane| masks[lane] & self.alive & !active != 0) == 0)
    }

    fn count_branch(&mut self) -> Result {
        self.branches += 1;
        ensure!(self.branches < MAX_BRANCHES, Fault, "endless loop: {MAX_BRANCHES} branches in one warp");
        Ok(())
    }
}
