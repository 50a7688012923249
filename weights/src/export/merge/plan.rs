//! Decides which weights are copied and which are computed, and in what format.

use anyhow::{Result, bail, ensure};

use super::base::{Base, Weight};
use super::placement::Changes;
use crate::export::ModelLayout;
use crate::export::encode::{Encoding, Float};
use crate::names;
use crate::tensors::Declaration;

/// The side of an FP8 block is the first of these that divides every matrix, as transformers requires.
const FP8_SIDES: [usize; 4] = [128, 64, 32, 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum MergeFormat {
    /// Each weight as the model stores it: a float, FP8 or MLX affine
    Same,
    /// Not quantized
    Bf16,
    /// Not quantized, and not rounded
    F32,
    /// The decoder's projections in blocks of FP8
    Fp8,
}

pub(super) struct Plan<'a> {
    /// In the order of their shards.
    pub(super) jobs: Vec<Job<'a>>,
    pub(super) format: OutputFormat,
}

/// What a [`MergeFormat`] comes to for a given base, and so what the new config.json must say.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OutputFormat {
    /// Quantized as the base is.
    Same,
    /// Not quantized, and in the base's float.
    Plain,
    /// Not quantized, and converted to this float.
    Float(Float),
    Fp8 {
        block: [usize; 2],
    },
}

pub(super) struct Job<'a> {
    pub(super) weight: &'a Weight,
    pub(super) changes: Changes,
    /// None if the weight's bytes are copied unchanged.
    pub(super) rewrite: Option<Rewrite>,
}

pub(super) struct Rewrite {
    pub(super) encoding: Encoding,
    /// The tensors to write, in the order in which `encoding` gives their bytes.
    pub(super) parts: Vec<Declaration>,
    /// Set if a stack is written as separate matrices: the rows of each. `parts` then lists each matrix's tensors in
    /// turn.
    pub(super) expert_rows: Option<usize>,
    /// The adapter was trained on this weight rounded to NF4.
    pub(super) through_nf4: bool,
}

impl OutputFormat {
    /// `changes` has an entry for each weight.
    pub(super) fn choose(base: &Base, changes: &[Changes], requested: Option<MergeFormat>, nf4: bool) -> Result<Self> {
        let changed = base.weights.iter().zip(changes).filter(|(weight, changes)| is_changed(weight, changes, nf4));
        let unwritable = changed.map(|(weight, _)| weight).find(|weight| weight.encoding.is_none());
        let obstacle = unwritable
            .map(|weight| format!("{} is stored as {}, which vlft does not write", weight.name, weight.format_name()));
        Ok(match (requested, obstacle) {
            (Some(MergeFormat::Bf16), _) => Self::Float(Float::Bf16),
            (Some(MergeFormat::F32), _) => Self::Float(Float::F32),
            (Some(MergeFormat::Fp8), _) if base.for_mlx => {
                bail!("only MLX reads this model's layout, and it reads no FP8; use --format same or --format bf16")
            }
            (Some(MergeFormat::Fp8), None) if base.is_block_fp8() => Self::Same,
            (Some(MergeFormat::Fp8), _) => Self::Fp8 { block: fp8_block(base)? },
            (Some(MergeFormat::Same), Some(obstacle)) => bail!("{obstacle}; use --format bf16 or --format fp8"),
            (None, Some(obstacle)) => {
                log::info!("writing bf16, as {obstacle}; --format fp8 takes half the room");
                Self::Float(Float::Bf16)
            }
            _ if base.weights.iter().any(Weight::is_quantized) => Self::Same,
            _ => Self::Plain,
        })
    }

    pub(super) fn is_new_format(self) -> bool {
        matches!(self, Self::Float(_) | Self::Fp8 { .. })
    }
}

fn is_changed(weight: &Weight, changes: &Changes, through_nf4: bool) -> bool {
    !changes.is_empty() || (through_nf4 && weight.takes_nf4())
}

impl<'a> Plan<'a> {
    pub(super) fn new(base: &'a Base, changes: Vec<Changes>, format: OutputFormat, through_nf4: bool) -> Self {
        let main_float = base.main_float().map(Encoding::Float);
        let is_fp8 = matches!(format, OutputFormat::Fp8 { .. });
        let unstacks = is_fp8 && ModelLayout::of(&base.config).has_unstacked_fp8_experts;
        let kept = base.weights.iter().zip(changes);
        let kept = kept.filter(|(weight, _)| format == OutputFormat::Same || !weight.is_activation_scale);
        let jobs = kept.map(|(weight, changes)| {
            let is_changed = is_changed(weight, &changes, through_nf4);
            let is_main = weight.is_adaptable() && (weight.encoding == main_float || weight.encoding.is_none());
            let encoding = match format {
                OutputFormat::Fp8 { block } if weight.is_projection() => {
                    Some(Encoding::BlockFp8 { block, scales: Float::F32 })
                }
                OutputFormat::Fp8 { .. } if weight.is_quantized() => Some(Encoding::Float(Float::Bf16)),
                OutputFormat::Float(float) if weight.is_quantized() || is_main || !changes.patches.is_empty() => {
                    Some(Encoding::Float(float))
                }
                _ => weight.encoding,
            };
            let rewrite = encoding.filter(|_| !weight.shape.contains(&0)).and_then(|encoding| {
                let stored = weight.declarations();
                let parts =
                    if format.is_new_format() { encoding.parts(&weight.name, &weight.shape) } else { stored.clone() };
                let through_nf4 = through_nf4 && weight.takes_nf4();
                (is_changed || parts != stored).then_some(Rewrite { encoding, parts, expert_rows: None, through_nf4 })
            });
            let is_unstacked = unstacks && weight.is_projection() && weight.is_stack() && !weight.is_transposed;
            let rewrite = rewrite.map(|rewrite| if is_unstacked { rewrite.unstacked(weight) } else { rewrite });
            Job { weight, changes, rewrite }
        });
        let mut jobs: Vec<_> = jobs.collect();
        jobs.sort_by_key(|job| &job.weight.shard);
        Self { jobs, format }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.jobs.iter().flat_map(Job::tensors).map(|tensor| tensor.bytes() as u64).sum()
    }
}

impl Rewrite {
    fn unstacked(self, stack: &Weight) -> Self {
        let [experts, rows, cols] = stack.stack();
        let name = stack.name.trim_end_matches(".weight");
        let (module, matrices) = match name.strip_suffix(names::GATE_UP) {
            Some(module) => (module, &[names::GATE, names::UP][..]),
            None => (name.trim_end_matches(names::DOWN), &[names::DOWN][..]),
        };
        let shape = [rows / matrices.len(), cols];
        let named = |expert| matrices.iter().map(move |matrix| format!("{module}{expert}.{matrix}.weight"));
        let parts = (0..experts).flat_map(named).flat_map(|name| self.encoding.parts(&name, &shape)).collect();
        Self { parts, expert_rows: Some(shape[0]), ..self }
    }
}

impl Job<'_> {
    /// The tensors that are written for this weight.
    pub(super) fn tensors(&self) -> Vec<Declaration> {
        self.rewrite.as_ref().map_or_else(|| self.weight.declarations(), |rewrite| rewrite.parts.clone())
    }

    pub(super) fn is_quantized(&self) -> bool {
        let is_quantized = |rewrite: &Rewrite| !matches!(rewrite.encoding, Encoding::Float(_));
        self.rewrite.as_ref().map_or(self.weight.is_quantized(), is_quantized)
    }
}

fn fp8_block(base: &Base) -> Result<[usize; 2]> {
    let projections: Vec<_> = base.weights.iter().filter(|weight| weight.is_projection()).collect();
    ensure!(
        !projections.is_empty(),
        "the model has no decoder layers with `*_proj` matrices to round; use --format bf16"
    );
    // Servers load gate and up separately, so each half of their fused stack must start a new block.
    let sides = |weight: &Weight| {
        let [_, rows, cols] = weight.stack();
        [if weight.is_stack() && weight.name.ends_with(names::GATE_UP) { rows / 2 } else { rows }, cols]
    };
    let divides =
        |side: &usize| projections.iter().flat_map(|weight| sides(weight)).all(|length| length.is_multiple_of(*side));
    let side = FP8_SIDES.into_iter().find(divides);
    match side {
        Some(side) if side == FP8_SIDES[0] => {}
        Some(side) => {
            log::warn!("FP8 blocks are {side} wide, as 128 does not divide every matrix; not all servers take that")
        }
        None => log::warn!("FP8 blocks are cut short at the ends of some matrices; transformers does not take that"),
    }
    Ok([side.unwrap_or(FP8_SIDES[0]); 2])
}
