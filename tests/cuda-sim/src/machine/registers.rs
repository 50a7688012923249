//! The registers of a warp. Each is an array over its lanes, so that an instruction is a loop that vectorises.

use bytemuck::{Pod, Zeroable, cast_mut, cast_ref};

use crate::ptx::Type;

pub(crate) const WARP_SIZE: usize = 32;
pub(crate) const ALL_LANES: Mask = !0;

/// A set of lanes, one bit each.
pub(crate) type Mask = u32;
pub(crate) type Lanes<T> = [T; WARP_SIZE];
/// The index of a row. A 64-bit register takes the next row too.
pub(crate) type Register = u16;

/// `array::from_fn` over the lanes, in the form that the compiler vectorises reliably.
#[inline(always)]
pub(crate) fn lanes<T: Copy + Default>(mut value: impl FnMut(usize) -> T) -> Lanes<T> {
    let mut lanes = [T::default(); WARP_SIZE];
    for (lane, slot) in lanes.iter_mut().enumerate() {
        *slot = value(lane);
    }
    lanes
}

#[inline(always)]
pub(crate) fn mask_of(mut member: impl FnMut(usize) -> bool) -> Mask {
    (0..WARP_SIZE).fold(0, |mask, lane| mask | Mask::from(member(lane)) << lane)
}

#[inline(always)]
pub(crate) fn each_lane(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize % WARP_SIZE);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// Calls `visit` for each lane in `mask`, in a loop that unrolls when the mask is full.
#[inline(always)]
pub(crate) fn for_each_lane(mask: Mask, visit: impl FnMut(usize)) {
    if mask == ALL_LANES { (0..WARP_SIZE).for_each(visit) } else { each_lane(mask).for_each(visit) }
}

/// What a register can hold. A narrow integer is sign-extended or zero-extended, according to its type.
pub(crate) trait Value: Copy + Default + Send + Sync + 'static {
    const TYPE: Type;
    fn from_raw(bits: u64) -> Self;
    fn to_raw(self) -> u64;
}

macro_rules! values {
    ($($rust:ty: $ptx:ident, $from:expr, $to:expr;)*) => {$(
        impl Value for $rust {
            const TYPE: Type = Type::$ptx;

            #[inline(always)]
            fn from_raw(bits: u64) -> Self {
                $from(bits)
            }

            #[inline(always)]
            fn to_raw(self) -> u64 {
                $to(self)
            }
        }
    )*};
    ($($rust:ty: $ptx:ident),*) => {
        values! { $($rust: $ptx, |bits| bits as $rust, |value| value as u64;)* }
    };
}

values! { u8: U8, u16: U16, u32: U32, u64: U64, i8: S8, i16: S16, i32: S32, i64: S64 }
values! {
    bool: Pred, |bits| bits & 1 == 1, u64::from;
    f32: F32, |bits| f32::from_bits(bits as u32), |value: f32| value.to_bits().into();
    f64: F64, f64::from_bits, f64::to_bits;
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Row(Lanes<u32>);

// SAFETY: a row is an array of integers.
unsafe impl Zeroable for Row {}
// SAFETY: so any bits are a row, and its alignment divides its size, so it has no padding.
unsafe impl Pod for Row {}

pub(crate) struct Registers(Vec<Row>);

impl Registers {
    pub(super) fn new(rows: usize) -> Self {
        Self(vec![Row::zeroed(); rows])
    }

    #[inline(always)]
    pub(crate) fn read<T: Value>(&self, register: Register) -> Lanes<T> {
        if T::TYPE.is_wide() {
            let rows: &[Row; 2] = self.0[register.into()..].first_chunk().expect("a wide register has two rows");
            let wide: &Lanes<u64> = cast_ref(rows);
            lanes(|lane| T::from_raw(wide[lane]))
        } else {
            let Row(narrow) = &self.0[usize::from(register)];
            lanes(|lane| T::from_raw(narrow[lane].into()))
        }
    }

    #[inline(always)]
    pub(crate) fn write<T: Value>(&mut self, register: Register, active: Mask, values: Lanes<T>) {
        if T::TYPE.is_wide() {
            let rows = self.0[register.into()..].first_chunk_mut::<2>().expect("a wide register has two rows");
            assign(cast_mut(rows), active, lanes(|lane| values[lane].to_raw()));
        } else {
            assign(&mut self.0[usize::from(register)].0, active, lanes(|lane| values[lane].to_raw() as u32));
        }
    }

    /// The lanes in which a predicate holds.
    #[inline(always)]
    pub(crate) fn mask(&self, predicate: Register) -> Mask {
        let Row(row) = &self.0[usize::from(predicate)];
        mask_of(|lane| row[lane] & 1 == 1)
    }
}

#[inline(always)]
fn assign<T: Copy + Default>(row: &mut Lanes<T>, active: Mask, values: Lanes<T>) {
    *row = match active {
        ALL_LANES => values,
        _ => lanes(|lane| std::hint::select_unpredictable(active & (1 << lane) != 0, values[lane], row[lane])),
    };
}
