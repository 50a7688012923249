//! A kernel's grid and arguments, and its launch.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::c_void;

use cudarc::driver::result;

use super::profile::Shape;
use super::{Cost, Gpu, Result, View, ViewMut, lock};

// As in `common.cuh`.
pub(super) const WARP: usize = 32;
pub(super) const THREADS: usize = 256;

/// A row of up to this many values gets one warp, and a wider row gets a whole block.
const NARROW_ROW: usize = 512;
/// Values for each thread of an element-wise kernel.
const VALUES_PER_THREAD: usize = 8;

/// How a kernel divides its work, as the kernel's source declares with `TILING` from `common.cuh`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub(super) threads: usize,
    /// The outputs of one block.
    pub(super) rows: usize,
    pub(super) cols: usize,
    /// Input rows must be padded to a multiple of this.
    pub(super) depth: usize,
    /// The grid has a multiple of this many row tiles.
    pub(super) band: usize,
    pub(super) shared_bytes: usize,
}

/// A kernel and its grid.
pub(super) struct Launch<'a> {
    name: &'a str,
    blocks: usize,
    threads: [usize; 2],
    shared_bytes: usize,
    flops: usize,
    shape: Shape,
}

impl<'a> Launch<'a> {
    pub(super) fn new(name: &'a str, blocks: usize, threads: usize) -> Self {
        Self { name, blocks, threads: [threads, 1], shared_bytes: 0, flops: 0, shape: [0; 3] }
    }

    /// For a kernel that declares its [`Tiling`].
    pub(super) fn tiled(name: &'a str, blocks: usize, tiling: Tiling) -> Self {
        Self { shared_bytes: tiling.shared_bytes, ..Self::new(name, blocks, tiling.threads) }
    }

    /// For a kernel that uses `FOR_EACH`.
    pub(super) fn per_value(name: &'a str, values: usize) -> Self {
        Self::new(name, values.div_ceil(THREADS * VALUES_PER_THREAD), THREADS).shape([values, 0, 0])
    }

    /// For a kernel that uses `team_row`.
    pub(super) fn per_row(name: &'a str, rows: usize, width: usize) -> Self {
        let launch = if width <= NARROW_ROW { Self::warp_per_row(name, rows) } else { Self::new(name, rows, THREADS) };
        launch.shape([rows, width, 0])
    }

    pub(super) fn warp_per_row(name: &'a str, rows: usize) -> Self {
        let blocks = rows.div_ceil(THREADS / WARP);
        Self { threads: [WARP, THREADS / WARP], ..Self::new(name, blocks, THREADS) }.shape([rows, 0, 0])
    }

    /// Gives each row of a [`Launch::per_row`] this much shared memory.
    pub(super) fn shared_per_row(self, bytes: usize) -> Self {
        Self { shared_bytes: self.threads[1] * bytes, ..self }
    }

    /// Sets the shape under which a profile lists the launch.
    pub(super) fn shape(self, shape: Shape) -> Self {
        Self { shape, ..self }
    }

    /// Adds to the launch's count of FLOPs.
    pub(super) fn flops(self, flops: usize) -> Self {
        Self { flops: self.flops + flops, ..self }
    }

    /// The shape and the FLOPs of a matrix product.
    pub(super) fn product(self, shape: Shape) -> Self {
        self.shape(shape).flops(2 * shape.iter().product::<usize>())
    }
}

/// A kernel's parameter, encoded with eight bytes for each field. A narrower field takes the low bytes.
pub(super) trait Argument {
    fn encode(&self, words: &mut Vec<u64>);

    /// The bytes that the kernel reads or writes through this argument.
    fn traffic(&self) -> usize {
        0
    }
}

macro_rules! scalar_arguments {
    ($($type:ty: $word:expr;)*) => {$(
        impl Argument for $type {
            fn encode(&self, words: &mut Vec<u64>) {
                words.push($word(*self));
            }
        }
    )*};
}

// A `usize` is the kernel's `int`. Counts that may pass 2^31 are given as `u64`.
scalar_arguments! {
    usize: |value| i32::try_from(value).expect("a dimension is below 2^31") as u64;
    u64: u64::from;
    u32: u64::from;
    bool: u64::from;
    f32: |value: f32| value.to_bits().into();
}

impl<T> Argument for View<'_, T> {
    fn encode(&self, words: &mut Vec<u64>) {
        assert!(!self.in_bf16, "this argument cannot be bf16");
        words.push(self.address);
    }

    fn traffic(&self) -> usize {
        self.bytes()
    }
}

/// Encodes as an `Output` in `f32`. A kernel may take a plain pointer instead, which is an `Output`'s first field.
impl<T> Argument for ViewMut<'_, T> {
    fn encode(&self, words: &mut Vec<u64>) {
        self.view().encode(words);
        words.extend([0, self.blank.into()]);
    }

    fn traffic(&self) -> usize {
        self.view().bytes() * if self.blank { 1 } else { 2 }
    }
}

/// Marks a view that the kernel takes either in `f32` or in bf16. It encodes as `Input` or `Output` in `common.cuh`.
pub(super) struct Either<V>(pub(super) V);

impl Argument for Either<View<'_>> {
    fn encode(&self, words: &mut Vec<u64>) {
        words.extend([self.0.address, self.0.in_bf16.into()]);
    }

    fn traffic(&self) -> usize {
        self.0.traffic()
    }
}

impl Argument for Either<ViewMut<'_>> {
    fn encode(&self, words: &mut Vec<u64>) {
        words.extend([self.0.address, self.0.in_bf16.into(), self.0.blank.into()]);
    }

    fn traffic(&self) -> usize {
        self.0.traffic()
    }
}

/// A null pointer for `None`.
impl Argument for Option<Either<ViewMut<'_>>> {
    fn encode(&self, words: &mut Vec<u64>) {
        self.as_ref().unwrap_or(&Either(ViewMut::new(0, 0))).encode(words);
    }

    fn traffic(&self) -> usize {
        self.as_ref().map_or(0, Either::traffic)
    }
}

/// A null pointer for `None`.
impl<T> Argument for Option<View<'_, T>> {
    fn encode(&self, words: &mut Vec<u64>) {
        self.unwrap_or(View::new(0, 0)).encode(words);
    }

    fn traffic(&self) -> usize {
        self.map_or(0, View::bytes)
    }
}

/// A tuple encodes as a struct with the same fields, in order.
macro_rules! struct_argument {
    ($($field:tt $type:ident),*) => {
        impl<$($type: Argument),*> Argument for ($($type,)*) {
            fn encode(&self, words: &mut Vec<u64>) {
                $(self.$field.encode(words);)*
            }

            fn traffic(&self) -> usize {
                0 $(+ self.$field.traffic())*
            }
        }
    };
}

struct_argument!(0 A, 1 B);
struct_argument!(0 A, 1 B, 2 C);
struct_argument!(0 A, 1 B, 2 C, 3 D);

/// Consecutive fields of one type.
impl<A: Argument, const N: usize> Argument for [A; N] {
    fn encode(&self, words: &mut Vec<u64>) {
        self.iter().for_each(|field| field.encode(words));
    }

    fn traffic(&self) -> usize {
        self.iter().map(A::traffic).sum()
    }
}

/// An argument of which a kernel touches only the fraction `part / whole`.
pub(super) struct Partly<A> {
    pub(super) argument: A,
    pub(super) part: usize,
    pub(super) whole: usize,
}

impl<A: Argument> Argument for Partly<A> {
    fn encode(&self, words: &mut Vec<u64>) {
        self.argument.encode(words);
    }

    fn traffic(&self) -> usize {
        self.argument.traffic() * self.part.min(self.whole) / self.whole.max(1)
    }
}

/// Encodes as `Batch` in `common.cuh`.
pub(super) struct Batch<A, const MOST: usize> {
    jobs: Vec<A>,
    /// The bytes that a job reads from L2, because an earlier job has the same input.
    repeated_bytes: usize,
}

impl<A, const MOST: usize> Batch<A, MOST> {
    /// `inputs` are the views that several jobs may share.
    pub(super) fn new<'a>(jobs: Vec<A>, inputs: impl IntoIterator<Item = View<'a>>) -> Self {
        assert!((1..=MOST).contains(&jobs.len()));
        let mut seen = BTreeSet::new();
        let repeated = inputs.into_iter().filter(|input| !seen.insert((input.address, input.len)));
        Self { jobs, repeated_bytes: repeated.map(View::bytes).sum() }
    }
}

impl<A: Argument, const MOST: usize> Argument for Batch<A, MOST> {
    fn encode(&self, words: &mut Vec<u64>) {
        self.jobs.iter().cycle().take(MOST).for_each(|job| job.encode(words));
        self.jobs.len().encode(words);
    }

    fn traffic(&self) -> usize {
        self.jobs.iter().map(A::traffic).sum::<usize>() - self.repeated_bytes
    }
}

impl Gpu {
    /// The caller must pass `arguments` in the kernel's order, and have asserted that each view fits the sizes passed.
    pub(super) fn launch(&self, launch: Launch, arguments: &[&dyn Argument]) -> Result<()> {
        if launch.blocks == 0 {
            return Ok(());
        }
        let cost = Cost::once(launch.flops, arguments.iter().map(|argument| argument.traffic()).sum());
        self.dispatch(launch.name, launch.shape, cost, |device| {
            let mut words = Vec::new();
            let mut starts = Vec::new();
            for argument in arguments {
                starts.push(words.len());
                argument.encode(&mut words);
            }
            let base = words.as_mut_ptr();
            let mut pointers: Vec<*mut c_void> = starts.iter().map(|&start| base.wrapping_add(start).cast()).collect();
            let function = lock(&device.loaded).function(launch.name, launch.shared_bytes)?;
            let stream = device.stream.cu_stream();
            let grid = (u32::try_from(launch.blocks).expect("a grid is below 2^31 blocks"), 1, 1);
            let block = (launch.threads[0] as u32, launch.threads[1] as u32, 1);
            let shared = launch.shared_bytes as u32;
            // SAFETY: there is a pointer into `words` for each of the kernel's parameters. Their device addresses come
            // from live views, whose lengths the caller has checked; kernels check the indices that they load.
            Ok(unsafe { result::launch_kernel(function.cu_function(), grid, block, shared, stream, &mut pointers) }?)
        })
    }
}
