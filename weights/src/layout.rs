//! The few forms in which weights are held while a model runs. Every format on disk is read into one of them.

use std::fmt;

use vlft_kernels::format::affine::Coding;
use vlft_kernels::format::{fp4, nf4, row_bytes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    F32,
    Bf16,
    F16,
    /// One scale for each `block` of [rows, columns].
    Fp8 {
        block: [usize; 2],
    },
    Nf4,
    /// A scale and an offset for each `group` of columns. `shuffled`: the file gives each column's group, so the
    /// columns of a group need not be neighbours.
    Integers {
        bits: usize,
        group: usize,
        coding: Coding,
        shuffled: bool,
    },
    Nvfp4,
}

/// How a weight is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    /// The tool or scheme that packed the weight, such as "gptq". None for plain floats and FP8.
    pub packing: Option<&'static str>,
    pub layout: Layout,
}

/// The memory that a loaded tensor takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Storage {
    pub format: &'static str,
    /// Scales included.
    pub bytes: usize,
    /// The files store the tensor, or at least one of its experts, in four bits.
    pub has_four_bits: bool,
}

impl Layout {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::Fp8 { .. } => "fp8",
            Self::Nf4 => "nf4",
            Self::Integers { bits: 4, .. } => "int4",
            Self::Integers { .. } => "int8",
            Self::Nvfp4 => "nvfp4",
        }
    }

    pub fn is_quantized(self) -> bool {
        !matches!(self, Self::F32 | Self::Bf16 | Self::F16)
    }

    pub(crate) fn is_four_bit(self) -> bool {
        matches!(self, Self::Nf4 | Self::Integers { bits: 4, .. } | Self::Nvfp4)
    }

    /// The memory for a stack of [matrices, rows, cols].
    pub fn storage(self, [count, rows, cols]: [usize; 3]) -> Storage {
        let len = count * rows * cols;
        let all_rows = count * rows;
        let bytes = match self {
            Self::F32 => 4 * len,
            Self::Bf16 | Self::F16 => 2 * len,
            Self::Fp8 { block } => len + 4 * count * rows.div_ceil(block[0]) * cols.div_ceil(block[1]),
            Self::Nf4 => len.div_ceil(nf4::BLOCK) * (nf4::BLOCK_BYTES + 4),
            Self::Integers { bits, group, coding, shuffled } => {
                // A fused matrix may come from two tensors, gate and up, each with a table of its columns' groups.
                let shuffles = if shuffled { count * 2 * cols * size_of::<u16>() } else { 0 };
                all_rows * (row_bytes(bits, cols) + 4 * cols.div_ceil(group) * coding.words()) + shuffles
            }
            Self::Nvfp4 => all_rows * (row_bytes(4, cols) + cols / fp4::BLOCK + 4),
        };
        Storage { format: self.name(), bytes, has_four_bits: self.is_four_bit() }
    }

    /// A layout that holds the values of both exactly, for stacking `rows` by `cols` matrices of each.
    pub(crate) fn common_with(self, other: Self, [rows, cols]: [usize; 2]) -> Self {
        use Coding::{WideBias, WideZeroPoint, ZeroPoint};
        match (self, other) {
            (Self::Fp8 { block: a }, Self::Fp8 { block: b }) => {
                Self::Fp8 { block: [gcd(gcd(a[0], b[0]), rows), gcd(a[1], b[1])] }
            }
            (
                Self::Integers { bits, group, coding, shuffled },
                Self::Integers { bits: other_bits, group: other_group, coding: other_coding, shuffled: also_shuffled },
            ) => {
                let coding = match [coding, other_coding].map(|coding| matches!(coding, ZeroPoint | WideZeroPoint)) {
                    _ if coding == other_coding => coding,
                    [true, true] => WideZeroPoint,
                    [false, false] => WideBias,
                    _ => return Self::F32,
                };
                let bits = bits.max(other_bits);
                let group = gcd(group, other_group);
                Self::Integers { bits, group, coding, shuffled: shuffled || also_shuffled }
            }
            (Self::Nf4, Self::Nf4) if !(rows * cols).is_multiple_of(nf4::BLOCK) => Self::F32,
            _ if self == other => self,
            _ => Self::F32,
        }
    }
}

/// A shape as [matrices, rows, cols]. A convolution's kernel counts as columns, and a vector is one row.
pub(crate) fn as_matrices(shape: &[usize], is_stack: bool) -> [usize; 3] {
    match *shape {
        [count, rows, cols] if is_stack => [count, rows, cols],
        [rows, _, ..] => [1, rows, shape[1..].iter().product()],
        _ => [1, 1, shape.iter().product()],
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(packing) = self.packing {
            write!(f, "{packing} ")?;
        }
        f.write_str(self.layout.name())
    }
}
