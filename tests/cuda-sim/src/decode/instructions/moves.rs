//! Moves between registers.

use crate::Result;
use crate::decode::decoder::Decoder;
use crate::decode::lanewise::{map, with_type};
use crate::error::{ensure, error};
use crate::machine::{Value, window};
use crate::ptx::{Operand, Space, Type};

pub(super) fn mov(d: &mut Decoder) -> Result {
    let ty = d.take_type()?;
    match d.exactly()? {
        [Operand::List(parts), whole] => unpack(d, ty, parts, whole),
        [whole, parts @ Operand::List(list)] => pack(d, ty, whole, parts, list.len()),
        [result, source] => {
            let source = d.input(source, ty)?;
            let result = d.output(result, ty)?;
            let copy = if ty.is_wide() { map(|[a]: [u64; 1]| a) } else { map(|[a]: [u32; 1]| a) };
            d.emit(&[result], &[source], copy.operation);
            Ok(())
        }
    }
}

fn part_type(whole: Type, count: usize) -> Result<Type> {
    let types = [Type::U8, Type::U16, Type::U32];
    let part = types.into_iter().find(|part| matches!(count, 2 | 4) && part.bytes() * count == whole.bytes());
    part.ok_or_else(|| error!(Unsupported, "not with {count} parts"))
}

/// The first part has the lowest bits.
fn pack(d: &mut Decoder, ty: Type, whole: &Operand, parts: &Operand, count: usize) -> Result {
    fn join<P: Value, T: Value, const N: usize>(parts: [P; N]) -> T {
        T::from_raw(parts.iter().rfold(0, |whole, part| whole << (8 * size_of::<P>()) | part.to_raw()))
    }
    let part = part_type(ty, count)?;
    let lanewise = with_type!(ty, [U16, U32, U64], T => with_type!(part, [U8, U16, U32], P => {
        if count == 2 { map(join::<P, T, 2>) } else { map(join::<P, T, 4>) }
    }));
    let parts = d.inputs(parts, part, count)?;
    let whole = d.output(whole, ty)?;
    d.emit(&[whole], &parts, lanewise.operation);
    Ok(())
}

fn unpack(d: &mut Decoder, ty: Type, parts: &[Operand], whole: &Operand) -> Result {
    let part_type = part_type(ty, parts.len())?;
    let whole = d.input(whole, ty)?;
    for (index, part) in parts.iter().enumerate() {
        let shift = 8 * part_type.bytes() * index;
        let lanewise = with_type!(ty, [U16, U32, U64], T => map(move |[a]: [T; 1]| (a >> shift).to_raw() as u32));
        let part = d.output(part, part_type)?;
        d.emit(&[part], &[whole], lanewise.operation);
    }
    Ok(())
}

/// Converts an address in a space to a generic one, or with `.to` back.
pub(super) fn cvta(d: &mut Decoder) -> Result {
    let space = d.take_space();
    ensure!(space != Space::Generic && d.take_type()? == Type::U64, Unsupported, "only with a space and .u64");
    let shift = if d.take("to") { window(space).wrapping_neg() } else { window(space) };
    d.apply(map(move |[address]: [u64; 1]| address.wrapping_add(shift)))
}
