//! Where a matrix product goes.

use super::block::Block;
use super::epilogue::Epilogue;

pub(super) struct Target<'a> {
    pub(super) block: Block<'a>,
    /// The row of `block` that each row of the product goes to, unless they go in order.
    pub(super) scatter: Option<&'a [u32]>,
    pub(super) accumulate: bool,
    pub(super) epilogue: Epilogue<'a>,
}

impl<'a> Target<'a> {
    pub(super) fn overwrite(block: Block<'a>) -> Self {
        Self { block, scatter: None, accumulate: false, epilogue: Epilogue::default() }
    }

    pub(super) fn add_to(block: Block<'a>) -> Self {
        Self { accumulate: true, ..Self::overwrite(block) }
    }
}
