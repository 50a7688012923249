//! Stacks of matrices on the device, in the format in which they were stored.

use bytemuck::cast_slice;

use super::allocation::Heap;
use super::launch::Argument;
use super::{Buffer, Gpu, Result, View};
use crate::format::affine::Coding;
use crate::format::{Affine, Format, Fp4, fp4, nf4, row_bytes};
use crate::{Dtype, Elements};

/// The fast kernels read stored rows in runs of this many values, or of a divisor of it.
pub(super) const RUN: usize = 16;

/// A frozen stack of matrices: one, or a layer's experts.
pub struct Weights {
    format: Format,
    shape: [usize; 3],
    block: [usize; 2],
    coding: Coding,
    data: Buffer<u8>,
    scales: Buffer,
    extra: Buffer<u8>,
    levels: Buffer,
}

/// A borrowed stack, with each matrix seen as it is stored or transposed.
#[derive(Clone, Copy)]
pub struct Matrices<'a> {
    pub(super) format: Format,
    /// [matrices, rows, cols], as stored.
    pub(super) shape: [usize; 3],
    /// For FP8, the tile that shares a scale. For integers, `Shuffle::band_rows` and the columns in a group.
    pub(super) block: [usize; 2],
    pub(super) coding: Coding,
    pub(super) data: View<'a, u8>,
    pub(super) transposed: bool,
    /// See [`Matrices::batch_invariant`].
    pub(super) is_batch_invariant: bool,
    /// The scales of FP8 or NF4, the `lines` of integer formats, or the `factors` of FP4.
    scales: Option<View<'a>>,
    /// The `scales` of FP4, or the `Shuffle::groups` of integer formats.
    pub(super) extra: Option<View<'a, u8>>,
    levels: Option<View<'a>>,
}

impl Gpu {
    /// Uploads a stack that is stored as `shape`, [matrices, rows, cols].
    ///
    /// Each matrix starts a new row of FP8 blocks, whereas NF4 blocks run on from one matrix to the next.
    pub fn place(&self, elements: Elements, shape: [usize; 3]) -> Result<Weights> {
        self.place_with(elements, shape, |data| self.upload_to(Heap::Plain, data))
    }

    /// [`Gpu::place`], but the bytes of the values or codes come from `read(offset, out)`. `elements` may be a mapped
    /// file, and a GB10 copies from a mapping at a small fraction of the speed at which it reads the file.
    pub fn place_read(
        &self,
        elements: Elements,
        shape: [usize; 3],
        read: impl Fn(usize, &mut [u8]) -> std::io::Result<()> + Sync,
    ) -> Result<Weights> {
        self.place_with(elements, shape, |data| {
            let mut buffer = self.allocate_on(Heap::Plain, data.len())?;
            self.fill(buffer.view_mut(), &read)?;
            Ok(buffer)
        })
    }

    fn place_with(
        &self,
        elements: Elements,
        shape: [usize; 3],
        upload: impl FnOnce(&[u8]) -> Result<Buffer<u8>>,
    ) -> Result<Weights> {
        let [count, rows, cols] = shape;
        let len = shape.iter().product::<usize>();
        let blocks = len.div_ceil(nf4::BLOCK);
        let all_rows = count * rows;
        let mut coding = Coding::ZeroPoint;
        let mut extra: &[u8] = &[];
        let mut extra_len = 0;
        let (format, data, scales, block, lengths): (_, &[u8], &[f32], _, _) = match elements {
            Elements::F32(values) => (Format::F32, cast_slice(values), &[], [1, 1], [4 * len, 0]),
            Elements::Bf16(values) => (Format::Bf16, cast_slice(values), &[], [1, 1], [2 * len, 0]),
            Elements::F16(values) => (Format::F16, cast_slice(values), &[], [1, 1], [2 * len, 0]),
            Elements::Fp8 { codes, scales, block } => {
                (Format::Fp8, codes, scales, block, [len, count * rows.div_ceil(block[0]) * cols.div_ceil(block[1])])
            }
            Elements::Nf4 { codes, scales } => {
                (Format::Nf4, codes, scales, [1, 1], [blocks * nf4::BLOCK_BYTES, blocks])
            }
            Elements::Affine(affine @ Affine { bits, codes, group, lines, shuffle, .. }) => {
                let format = if bits == 4 { Format::Int4 } else { Format::Int8 };
                let band_rows = shuffle.map_or(1, |shuffle| shuffle.band_rows);
                coding = affine.coding;
                if let Some(shuffle) = shuffle {
                    assert!(shuffle.groups.iter().all(|&index| usize::from(index) * group < cols));
                    (extra, extra_len) = (cast_slice(shuffle.groups), 2 * all_rows.div_ceil(band_rows) * cols);
                }
                let lengths = [row_bytes(bits, cols), cols.div_ceil(group) * coding.words()].map(|row| all_rows * row);
                (format, codes, cast_slice(lines), [band_rows, group], lengths)
            }
            Elements::Fp4(Fp4 { codes, scales, factors }) => {
                (extra, extra_len) = (scales, all_rows * cols.div_ceil(fp4::BLOCK));
                (Format::Fp4, codes, factors, [1, fp4::BLOCK], [all_rows * row_bytes(4, cols), all_rows])
            }
        };
        let fits = [data.len(), scales.len()] == lengths && extra.len() == extra_len;
        assert!(len > 0 && fits, "the values do not have the shape {shape:?}");
        let levels = self.upload(if format == Format::Nf4 { &nf4::LEVELS[..] } else { &[] })?;
        let data = upload(data)?;
        let scales = self.upload_to(Heap::Plain, scales)?;
        let extra = self.upload_to(Heap::Plain, extra)?;
        Ok(Weights { format, shape, block, coding, data, scales, extra, levels })
    }
}

impl Weights {
    /// A description that is equal for two stacks if the kernels read them in the same way.
    pub fn layout(&self) -> String {
        let Self { format, shape, block, coding, .. } = self;
        format!("{format:?} {shape:?} in blocks of {block:?}, {coding:?}, {} more bytes", self.extra.view().len)
    }

    /// The matrices as they are stored.
    pub fn matrices(&self) -> Matrices<'_> {
        let Self { format, shape, block, coding, .. } = *self;
        let scales = Some(self.scales.view());
        let levels = Some(self.levels.view());
        let extra = Some(self.extra.view()).filter(|extra| extra.len > 0);
        Matrices {
            format,
            shape,
            block,
            coding,
            data: self.data.view(),
            transposed: false,
            is_batch_invariant: false,
            scales,
            extra,
            levels,
        }
    }
}

impl<'a> Matrices<'a> {
    /// `count` matrices, end to end.
    pub fn dense(values: View<'a>, count: usize, cols: usize) -> Self {
        let shape = [count, values.rows(count * cols), cols];
        let data = View::new(values.address, values.bytes());
        let format = Format::of(values.stored_as());
        let block = [1, 1];
        let coding = Coding::ZeroPoint;
        Self {
            format,
            shape,
            block,
            coding,
            data,
            transposed: false,
            is_batch_invariant: false,
            scales: None,
            extra: None,
            levels: None,
        }
    }

    /// Each matrix's transpose, without a copy.
    pub fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// Asks for the tensor-core kernel whatever the number of rows, so that no row's result depends on the others.
    /// [`Gpu::is_batch_invariant`] says whether that kernel can take the matrices.
    pub fn batch_invariant(self, is_batch_invariant: bool) -> Self {
        Self { is_batch_invariant, ..self }
    }

    /// Whether a product without addends is left to cuBLAS: that of a single matrix which needs no unpacking.
    pub(crate) fn is_for_cublas(&self, dtype: Dtype) -> bool {
        self.format == Format::of(dtype) && self.shape[0] == 1 && !self.is_batch_invariant
    }

    /// Whether the fast kernels can take the weights, which they read in aligned runs that share a scale.
    pub(super) fn has_whole_runs(&self) -> bool {
        let Self { format, shape: [_, _, cols], block, coding, data, extra, .. } = *self;
        let in_one_block = block[1].is_multiple_of(RUN) || block[1] >= cols;
        let one_scale = match format {
            Format::Fp8 => in_one_block,
            // With shuffled columns, the kernels look up a scale for each value.
            Format::Int4 | Format::Int8 if extra.is_some() => coding == Coding::ZeroPoint,
            Format::Int4 | Format::Int8 => in_one_block && coding.words() == 1,
            _ => true,
        };
        one_scale && cols.is_multiple_of(RUN) && data.address.is_multiple_of(16)
    }

    /// The length of an input row, and of an output row.
    pub(crate) fn depth_and_width(&self) -> [usize; 2] {
        let [_, rows, cols] = self.shape;
        if self.transposed { [cols, rows] } else { [rows, cols] }
    }
}

/// Encodes as `Weights` in `weights.cuh`.
impl Argument for Matrices<'_> {
    fn encode(&self, words: &mut Vec<u64>) {
        let [_, rows, cols] = self.shape;
        let [block_rows, block_cols] = self.block;
        let [scale_rows, scale_cols] = [rows.div_ceil(block_rows), cols.div_ceil(block_cols)];
        let sizes = [self.format as usize, rows, cols, block_rows, block_cols, scale_rows, scale_cols];
        (self.data, self.scales, self.levels, sizes).encode(words);
        let bits = if self.format == Format::Int8 { 8 } else { 4 };
        (self.extra, [self.coding as usize, row_bytes(bits, cols)]).encode(words);
    }

    fn traffic(&self) -> usize {
        (self.data, self.scales).traffic() + self.extra.traffic()
    }
}
