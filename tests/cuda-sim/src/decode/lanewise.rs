//! Lifts a function of one thread's values to an operation on a warp's registers.

use crate::Result;
use crate::machine::{Args, Block, Mask, Operation, Value, WARP_SIZE, Warp, lanes};
use crate::ptx::Type;

pub(super) struct Lanewise {
    /// The type of the result, and then of each input.
    pub(super) types: Vec<Type>,
    pub(super) operation: Operation,
}

/// Boxes a closure. The bound lets the caller leave out the types of the closure's parameters.
pub(super) fn operation(f: impl Fn(&mut Warp, &mut Block, &Args, Mask) -> Result + Send + Sync + 'static) -> Operation {
    Box::new(f)
}

/// `array::from_fn`, but always inlined: one call that is left in a loop over lanes keeps it from vectorising.
#[inline(always)]
pub(super) fn array<T: Copy + Default, const N: usize>(element: impl Fn(usize) -> T) -> [T; N] {
    let mut array = [T::default(); N];
    for (index, slot) in array.iter_mut().enumerate() {
        *slot = element(index);
    }
    array
}

/// Lifts `f`, whose inputs have one type. Inactive lanes are computed too, so `f` must not panic on any input.
pub(super) fn map<T: Value, R: Value, const N: usize>(f: impl Fn([T; N]) -> R + Send + Sync + 'static) -> Lanewise {
    let operation = operation(move |Warp { registers, .. }, _, args, active| {
        let mut inputs = [[T::default(); WARP_SIZE]; N];
        for (index, input) in inputs.iter_mut().enumerate() {
            *input = registers.read(args[1 + index]);
        }
        registers.write(args[0], active, lanes(|lane| f(array(|index| inputs[index][lane]))));
        Ok(())
    });
    Lanewise { types: std::iter::once(R::TYPE).chain([T::TYPE; N]).collect(), operation }
}

/// [`map`] with one more input, of another type.
pub(super) fn map_with<T: Value, L: Value, R: Value, const N: usize>(
    f: impl Fn([T; N], L) -> R + Send + Sync + 'static,
) -> Lanewise {
    let operation = operation(move |Warp { registers, .. }, _, args, active| {
        let mut inputs = [[T::default(); WARP_SIZE]; N];
        for (index, input) in inputs.iter_mut().enumerate() {
            *input = registers.read(args[1 + index]);
        }
        let last = registers.read(args[1 + N]);
        let results = lanes(|lane| f(array(|index| inputs[index][lane]), last[lane]));
        registers.write(args[0], active, results);
        Ok(())
    });
    Lanewise { types: std::iter::once(R::TYPE).chain([T::TYPE; N]).chain([L::TYPE]).collect(), operation }
}

/// Evaluates the body with `$T` as the Rust type of the listed PTX type that `$ty` is, and fails for any other.
macro_rules! with_type {
    ($ty:expr, [$($listed:ident),+], $T:ident => $body:expr) => {
        match $ty {
            $($crate::ptx::Type::$listed => {
                type $T = $crate::decode::lanewise::rust::$listed;
                $body
            })+
            other => return Err($crate::error::error!(Unsupported, "not with the type {other:?}")),
        }
    };
}

pub(super) use with_type;

/// The Rust types for `with_type!`. A narrow float is a marker type that encodes and decodes, and serves its pair too.
pub(super) mod rust {
    pub(crate) use crate::numeric::{Bf16, Bf16 as Bf16x2, E4m3 as E4m3x2, E5m2 as E5m2x2, F16, F16 as F16x2};

    pub(crate) type Pred = bool;
    pub(crate) type U8 = u8;
    pub(crate) type U16 = u16;
    pub(crate) type U32 = u32;
    pub(crate) type U64 = u64;
    pub(crate) type S8 = i8;
    pub(crate) type S16 = i16;
    pub(crate) type S32 = i32;
    pub(crate) type S64 = i64;
    pub(crate) type F32 = f32;
    pub(crate) type F64 = f64;
}
