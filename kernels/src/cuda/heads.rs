//! RMSNorm and RoPE on attention's heads. One launch takes the queries, the keys and the values.

use super::launch::{Argument, Batch, Either, Launch, Partly, THREADS};
use super::{Gpu, Result, View, ViewMut};
use crate::Heads;

// As in `heads.cu`.
const HEAD_LANES: usize = 8;
const MOST_JOBS: usize = 3;

/// The arguments of [`crate::Cpu::prepare_heads`].
pub struct HeadsForward<'a> {
    pub heads: Heads<View<'a>>,
    pub x: View<'a>,
    pub to: Option<View<'a, u32>>,
    pub out: ViewMut<'a>,
}

/// The arguments of [`crate::Cpu::prepare_heads_backward`]. Jobs may share a blank `dx`, if they cover its columns.
pub struct HeadsBackward<'a> {
    pub heads: Heads<View<'a>>,
    pub x: Option<View<'a>>,
    pub dy: View<'a>,
    pub dx: ViewMut<'a>,
}

impl Argument for Heads<View<'_>> {
    fn encode(&self, words: &mut Vec<u64>) {
        let Self { rows, width, first_col, count, head_dim, norm_weight, eps, angles, sections } = *self;
        let pairs = angles.map_or(0, |[cos, _]| cos.width(rows));
        assert!(self.columns().end <= width && 2 * pairs <= head_dim && i32::try_from(rows * count).is_ok());
        assert!(norm_weight.is_none_or(|weight| weight.len == head_dim));
        assert!(angles.is_none_or(|[cos, sin]| sin.len == cos.len) && pairs.is_multiple_of(sections));
        ([rows, width, first_col, count, head_dim], norm_weight, eps).encode(words);
        (angles.map_or([None; 2], |angles| angles.map(Some)), pairs, pairs / sections).encode(words);
    }

    fn traffic(&self) -> usize {
        self.angles.map_or(0, |angles| angles.traffic())
    }
}

impl Heads<View<'_>> {
    /// A view of the whole matrix, of which a kernel touches only the heads' columns.
    fn in_matrix<A>(&self, argument: A) -> Partly<A> {
        Partly { argument, part: self.columns().len(), whole: self.width }
    }
}

fn launch<'a>(kernel: &'a str, jobs: &[Heads<View>]) -> Launch<'a> {
    let blocks = jobs.iter().map(|heads| (heads.rows * heads.count * HEAD_LANES).div_ceil(THREADS)).max();
    Launch::new(kernel, jobs.len() * blocks.unwrap_or(0), THREADS).shape([
        jobs[0].rows,
        jobs[0].count,
        jobs[0].head_dim,
    ])
}

impl Gpu {
    pub fn prepare_heads(&self, jobs: Vec<HeadsForward>) -> Result<()> {
        let all_heads = Vec::from_iter(jobs.iter().map(|job| job.heads));
        let arguments = jobs.into_iter().map(|HeadsForward { heads, x, to, out }| {
            let bound = out.view().rows(heads.columns().len());
            assert!(x.len == heads.rows * heads.width && to.map_or(bound, |to| to.len) == heads.rows);
            let out = Partly { argument: Either(out.blank()), part: heads.rows, whole: bound };
            (heads, heads.in_matrix(Either(x)), (to, bound), out)
        });
        self.launch(
            launch("prepare_heads_forward", &all_heads),
            &[&Batch::<_, MOST_JOBS>::new(arguments.collect(), [])],
        )
    }

    pub fn prepare_heads_backward(&self, jobs: Vec<HeadsBackward>) -> Result<()> {
        let all_heads = Vec::from_iter(jobs.iter().map(|job| job.heads));
        let arguments = jobs.into_iter().map(|HeadsBackward { heads, x, dy, dx }| {
            assert!(dx.len == heads.rows * heads.width && dy.len == heads.rows * heads.columns().len());
            assert!(x.map_or(heads.norm_weight.is_none(), |x| x.len == dx.len));
            (heads, heads.in_matrix(Either(x.unwrap_or(View::new(0, 0)))), Either(dy), heads.in_matrix(Either(dx)))
        });
        self.launch(
            launch("prepare_heads_backward", &all_heads),
            &[&Batch::<_, MOST_JOBS>::new(arguments.collect(), [])],
        )
    }
}
