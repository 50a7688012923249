//! Instructions in which the lanes of a warp exchange values. The last operand of each is the mask of its members.

use crate::Result;
use crate::decode::builder::Virtual;
use crate::decode::decoder::Decoder;
use crate::decode::lanewise::{operation, with_type};
use crate::error::ensure;
use crate::machine::{Action, Lanes, Mask, Members, Operation, POISON, Register, WARP_SIZE, Warp};
use crate::machine::{each_lane, lanes, mask_of, permute};
use crate::ptx::{Operand, Type};

pub(super) fn together(
    d: &mut Decoder,
    outputs: &[Virtual],
    inputs: &[Virtual],
    members: &Operand,
    run: Operation,
) -> Result {
    d.require(&["sync"])?;
    let index = (outputs.len() + inputs.len()) as u8;
    let inputs = [inputs, &[d.input(members, Type::U32)?]].concat();
    d.emit_action(outputs, &inputs, Action::Together(Members::Named(index), run));
    Ok(())
}

/// For each lane, the mask of the lanes that run the instruction together with it.
#[inline(always)]
fn groups(warp: &Warp, members: Register, active: Mask) -> Lanes<Mask> {
    let members = warp.registers.read::<Mask>(members);
    lanes(|lane| members[lane] & active)
}

pub(super) fn shuffle(d: &mut Decoder) -> Result {
    ensure!(d.take_type()? == Type::U32, Unsupported, "only with .b32");
    let [results, value, lane, bounds, members] = d.exactly()?;
    let run = match d.require(&["up", "down", "bfly", "idx"])? {
        "up" => shuffle_by(true, |lane, b, _| lane - b),
        "down" => shuffle_by(false, |lane, b, _| lane + b),
        "bfly" => shuffle_by(false, |lane, b, _| lane ^ b),
        _ => shuffle_by(false, |lane, b, segment| lane & segment | b & !segment),
    };
    let inputs = [d.input(value, Type::U32)?, d.input(lane, Type::U32)?, d.input(bounds, Type::U32)?];
    let outputs = d.output_and_predicate(results, Type::U32)?;
    together(d, &outputs, &inputs, members, run)
}

/// `source` maps a lane, its operand and its segment mask to the lane that it reads.
fn shuffle_by(up: bool, source: impl Fn(i32, i32, i32) -> i32 + Send + Sync + 'static) -> Operation {
    operation(move |warp, _, args, active| {
        let groups = groups(warp, args[5], active);
        let registers = &mut warp.registers;
        let values = registers.read::<u32>(args[2]);
        let b = registers.read::<i32>(args[3]);
        let c = registers.read::<i32>(args[4]);
        let segment = lanes(|lane| c[lane] >> 8 & 31);
        let limits = lanes(|lane| lane as i32 & segment[lane] | c[lane] & 31 & !segment[lane]);
        let sources = lanes(|lane| source(lane as i32, b[lane] & 31, segment[lane]));
        let in_range = lanes(|lane| if up { sources[lane] >= limits[lane] } else { sources[lane] <= limits[lane] });
        let sources = lanes(|lane| if in_range[lane] { sources[lane] as u32 % 32 } else { lane as u32 });
        let values = permute(values, sources);
        // The value read from a lane that takes no part is undefined.
        let is_defined = |lane: usize| groups[lane] >> sources[lane] & 1 == 1;
        let poison = u32::from_ne_bytes([POISON; 4]);
        registers.write(args[0], active, lanes(|lane| if is_defined(lane) { values[lane] } else { poison }));
        registers.write(args[1], active, in_range);
        Ok(())
    })
}

pub(super) fn vote(d: &mut Decoder) -> Result {
    let [result, predicate, members] = d.exactly()?;
    let mode = d.require(&["all", "any", "uni", "ballot"])?;
    let ty = d.take_type()?;
    let run = match mode {
        "all" => tally(|yes, group| (yes == group).into()),
        "any" => tally(|yes, _| (yes != 0).into()),
        "uni" => tally(|yes, group| (yes == 0 || yes == group).into()),
        _ => tally(|yes, _| yes),
    };
    let predicate = d.input(predicate, Type::Pred)?;
    let result = d.output(result, ty)?;
    together(d, &[result], &[predicate], members, run)
}

/// `count` maps the lanes of a group that voted yes, and the whole group, to the result.
fn tally(count: impl Fn(Mask, Mask) -> u32 + Send + Sync + 'static) -> Operation {
    operation(move |warp, _, args, active| {
        let yes = warp.registers.mask(args[1]);
        let groups = groups(warp, args[2], active);
        warp.registers.write(args[0], active, lanes(|lane| count(yes & groups[lane], groups[lane])));
        Ok(())
    })
}

pub(super) fn match_values(d: &mut Decoder) -> Result {
    let [results, value, members] = d.exactly()?;
    let all = d.require(&["any", "all"])? == "all";
    let ty = d.take_type()?;
    let run = with_type!(ty, [U32, U64], T => operation(move |warp, _, args, active| {
        let values = warp.registers.read::<T>(args[2]);
        let groups = groups(warp, args[3], active);
        let equal = lanes(|lane| groups[lane] & mask_of(|other| values[other] == values[lane]));
        let agreed = lanes(|lane| equal[lane] == groups[lane]);
        warp.registers.write(args[0], active, lanes(|lane| if all && !agreed[lane] { 0 } else { equal[lane] }));
        warp.registers.write(args[1], active, agreed);
        Ok(())
    }));
    let value = d.input(value, ty)?;
    let outputs = d.output_and_predicate(results, Type::U32)?;
    together(d, &outputs, &[value], members, run)
}

pub(super) fn reduce(d: &mut Decoder) -> Result {
    let [result, value, members] = d.exactly()?;
    let name = d.require(&["add", "min", "max", "and", "or", "xor"])?;
    let ty = d.take_type()?;
    let run = with_type!(ty, [U32, S32], T => {
        let combine: fn(T, T) -> T = match name {
            "add" => T::wrapping_add,
            "min" => T::min,
            "max" => T::max,
            "and" => |a, b| a & b,
            "or" => |a, b| a | b,
            _ => |a, b| a ^ b,
        };
        operation(move |warp, _, args, active| {
            let values = warp.registers.read::<T>(args[1]);
            let groups = groups(warp, args[2], active);
            let mut rest = active;
            while let Some(lane) = each_lane(rest).next() {
                let total = each_lane(groups[lane]).map(|member| values[member]).reduce(combine);
                warp.registers.write(args[0], groups[lane], [total.unwrap_or_default(); WARP_SIZE]);
                rest &= !groups[lane];
            }
            Ok(())
        })
    });
    let value = d.input(value, ty)?;
    let result = d.output(result, ty)?;
    together(d, &[result], &[value], members, run)
}

pub(super) fn active_mask(d: &mut Decoder) -> Result {
    let [result] = d.exactly()?;
    let ty = d.take_type()?;
    let run = operation(|warp, _, args, active| {
        warp.registers.write(args[0], active, [active; WARP_SIZE]);
        Ok(())
    });
    let result = d.output(result, ty)?;
    d.emit(&[result], &[], run);
    Ok(())
}
