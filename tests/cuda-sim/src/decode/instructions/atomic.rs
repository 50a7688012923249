//! `atom` and `red`. Lanes update in their order, and so do warps and blocks, which makes the result repeatable.

use bytemuck::Pod;

use super::memory::take_ordering;
use crate::Result;
use crate::decode::decoder::Decoder;
use crate::decode::lanewise::{operation, with_type};
use crate::error::{ensure, error};
use crate::machine::{Access, Address, Operation, Value, WARP_SIZE, each_lane};
use crate::numeric::{Narrow, flush_subnormal};
use crate::ptx::{Space, Type};

pub(super) fn decode(d: &mut Decoder, returns_old: bool) -> Result {
    take_ordering(d);
    let name = d.require(&["add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"])?;
    let space = d.take_space();
    let ty = d.take_type()?;
    d.kernel.has_global_atomics |= space != Space::Shared;

    let count = 2 + usize::from(returns_old) + usize::from(name == "cas");
    ensure!(d.operands.len() == count, Unsupported, "only with {count} operands");
    let (result, operands) = d.operands.split_at(returns_old.into());
    let (base, address) = d.address(&operands[0], space)?;
    // Only `cas` has two operands. The other operations pass their single operand twice.
    let inputs = [base, d.input(&operands[1], ty)?, d.input(&operands[operands.len() - 1], ty)?];
    let update = match (name, ty) {
        ("add", Type::F32) if space == Space::Shared => update(address, |old: f32, b, _| old + b),
        ("add", Type::F32) => {
            update(address, |old: f32, b, _| flush_subnormal(flush_subnormal(old) + flush_subnormal(b)))
        }
        ("add", Type::F64) => update(address, |old: f64, b, _| old + b),
        ("add", _) if ty.is_half() && d.take("noftz") => with_type!(ty, [F16, F16x2, Bf16, Bf16x2], T => {
            match ty.bytes() {
                2 => update(address, |old: u16, b, _| add::<T>(old.into(), b.into()) as u16),
                _ => update(address, |old: u32, b, _| add::<T>(old, b) | add::<T>(old >> 16, b >> 16) << 16),
            }
        }),
        _ => with_type!(ty, [U16, U32, U64, S32, S64], T => update::<T>(address, match name {
            "add" => |old, b, _| old.wrapping_add(b),
            "min" => |old, b, _| old.min(b),
            "max" => |old, b, _| old.max(b),
            "and" => |old, b, _| old & b,
            "or" => |old, b, _| old | b,
            "xor" => |old, b, _| old ^ b,
            "exch" => |_, b, _| b,
            "cas" => |old, b, c| if old == b { c } else { old },
            "inc" if ty == Type::U32 => |old, b, _| if old >= b { 0 } else { old + 1 },
            "dec" if ty == Type::U32 => |old, b, _| if old == 0 || old > b { b } else { old - 1 },
            _ => return Err(error!(Unsupported, "only with .u32")),
        })),
    };
    let old = if let [result] = result { d.output(result, ty)? } else { d.scratch(ty) };
    d.emit(&[old], &inputs, update);
    Ok(())
}

fn add<T: Narrow>(a: u32, b: u32) -> u32 {
    T::nearest(T::decode(a) + T::decode(b))
}

fn update<T: Value + Pod>(address: Address, new_value: fn(T, T, T) -> T) -> Operation {
    operation(move |warp, block, args, active| {
        let addresses = &mut address.of_lanes(warp, args[1]);
        let b = warp.registers.read::<T>(args[2]);
        let c = warp.registers.read::<T>(args[3]);
        let mut places = block.places(address.space, addresses, active, size_of::<T>(), Access::Atomic)?;
        let mut old = [T::default(); WARP_SIZE];
        for lane in each_lane(active) {
            old[lane] = places.get(lane, 0);
            places.set(lane, 0, new_value(old[lane], b[lane], c[lane]));
        }
        warp.registers.write(args[0], active, old);
        Ok(())
    })
}
