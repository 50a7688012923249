//! A kernel's code after decoding.

use super::{Block, Mask, Register, Warp};
use crate::Result;

/// The most registers that one instruction names: `mma` has 14.
pub(crate) const MAX_ARGS: usize = 14;

/// An instruction's outputs, then its inputs. Literals and addresses are in registers too.
pub(crate) type Args = [Register; MAX_ARGS];

/// What an instruction does to the active lanes, of which there is at least one.
pub(crate) type Operation = Box<dyn Fn(&mut Warp, &mut Block, &Args, Mask) -> Result + Send + Sync>;

pub(crate) struct Program {
    pub(crate) code: Vec<Instruction>,
    pub(crate) rows: usize,
    /// Registers that are never written, with whether they are wide, and their value.
    pub(crate) constants: Vec<(Register, bool, u64)>,
    pub(crate) specials: Vec<(Register, Special)>,
    /// Rows that some path reads before it writes them. No other row needs poison.
    pub(crate) undefined: Vec<Register>,
}

pub(crate) struct Instruction {
    pub(crate) action: Action,
    pub(crate) args: Args,
    pub(crate) guard: Option<Guard<Register>>,
    pub(crate) line: u32,
}

pub(crate) enum Action {
    Run(Operation),
    /// A `.sync` instruction, which runs once all the lanes in its mask have reached it.
    Together(Members, Operation),
    Branch(usize),
    Barrier,
    Exit,
}

/// The lanes that an instruction waits for, unless they have exited.
#[derive(Clone, Copy)]
pub(crate) enum Members {
    WholeWarp,
    /// The mask is the argument at this index.
    Named(u8),
}

#[derive(Clone, Copy)]
pub(crate) struct Guard<R> {
    pub(crate) predicate: R,
    pub(crate) negated: bool,
}

/// The special registers. Those with an index have one for each of x, y and z.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
    /// `%lanemask_*`: the lanes below, at and above this one, as far as each is asked for.
    LaneMask([bool; 3]),
    DynamicSharedBytes,
}
