//! Loads, stores and asynchronous copies.

use bytemuck::Pod;

use crate::Result;
use crate::decode::builder::Origin;
use crate::decode::decoder::Decoder;
use crate::decode::lanewise::{operation, with_type};
use crate::error::{ensure, error};
use crate::machine::{
    Access, Address, Operation, Value, WARP_SIZE, check_alignment, each_lane, for_each_lane, lanes, mask_of,
};
use crate::ptx::{Literal, Operand, Space, Type};

/// These modifiers change nothing here, since there is no cache and every access is visible at once.
const ORDERINGS: &[&str] = &["weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"];
const SCOPES: &[&str] = &["cta", "gpu", "gl", "sys"];
const CACHE_OPERATORS: &[&str] = &["ca", "cg", "cs", "lu", "cv", "wb", "wt"];
const EVICTIONS: &[&str] = &["L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::no_allocate"];
const PREFETCHES: &[&str] = &["L2::64B", "L2::128B", "L2::256B"];

pub(super) fn take_ordering(d: &mut Decoder) {
    d.take_one_of(ORDERINGS);
    d.take_one_of(SCOPES);
}

pub(super) fn fence(d: &mut Decoder) -> Result {
    take_ordering(d);
    d.exactly::<0>().map(drop)
}

/// The space, type and vector length of a load or store.
fn shape(d: &mut Decoder) -> Result<(Space, Type, usize)> {
    take_ordering(d);
    for hints in [&["nc"], CACHE_OPERATORS, EVICTIONS, PREFETCHES] {
        d.take_one_of(hints);
    }
    let count = match d.take_one_of(&["v2", "v4", "v8"]) {
        Some("v2") => 2,
        Some("v4") => 4,
        Some(_) => 8,
        None => 1,
    };
    Ok((d.take_space(), d.take_type()?, count))
}

/// The unsigned type with as many bits.
fn bits_of(ty: Type) -> Type {
    [Type::U8, Type::U16, Type::U32, Type::U64][ty.bytes().ilog2() as usize]
}

pub(super) fn load(d: &mut Decoder) -> Result {
    let (space, ty, count) = shape(d)?;
    let [results, address] = d.exactly()?;
    let (base, address) = d.address(address, space)?;
    let parameter = match d.kernel.builder.registers[base.0].1 {
        Origin::Constant(start) if address.space == Space::Param => Some(start.wrapping_add(address.offset) as usize),
        _ => None,
    };
    let loaded = if matches!(ty, Type::S8 | Type::S16) { ty } else { bits_of(ty) };
    let results = d.outputs(results, ty, count)?;
    with_type!(loaded, [U8, U16, U32, U64, S8, S16], T => match parameter {
        Some(start) => d.emit(&results, &[], load_parameter::<T>(start, count)),
        None => d.emit(&results, &[base], load_values::<T>(address, count)),
    });
    Ok(())
}

fn load_values<T: Value + Pod>(address: Address, count: usize) -> Operation {
    operation(move |warp, block, args, active| {
        let addresses = &mut address.of_lanes(warp, args[count]);
        let places = block.places(address.space, addresses, active, count * size_of::<T>(), Access::Read)?;
        for (index, &result) in args[..count].iter().enumerate() {
            warp.registers.write(result, active, lanes(|lane| places.get::<T>(lane, index)));
        }
        Ok(())
    })
}

/// A kernel's parameter by name, which is the same for every lane.
fn load_parameter<T: Value + Pod>(start: usize, count: usize) -> Operation {
    operation(move |warp, block, args, active| {
        let size = count * size_of::<T>();
        let bytes = block.parameters.get(start..).and_then(|rest| rest.get(..size)).filter(|_| start & (size - 1) == 0);
        let bytes = bytes.ok_or_else(|| error!(Fault, "out of bounds or misaligned: parameter offset {start}"))?;
        for (&result, value) in args.iter().zip(bytes.chunks_exact(size_of::<T>())) {
            warp.registers.write(result, active, [bytemuck::pod_read_unaligned::<T>(value); WARP_SIZE]);
        }
        Ok(())
    })
}

pub(super) fn store(d: &mut Decoder) -> Result {
    let (space, ty, count) = shape(d)?;
    let [address, values] = d.exactly()?;
    let (base, address) = d.address(address, space)?;
    let mut inputs = d.inputs(values, ty, count)?;
    if ty == Type::F32 && matches!(space, Space::Global | Space::Generic) {
        inputs = inputs.into_iter().map(|value| d.skewed(value, ty)).collect::<Result<_>>()?;
    }
    inputs.push(base);
    d.emit(&[], &inputs, with_type!(bits_of(ty), [U8, U16, U32, U64], T => store_values::<T>(address, count)));
    Ok(())
}

fn store_values<T: Value + Pod>(address: Address, count: usize) -> Operation {
    operation(move |warp, block, args, active| {
        let is_stored = |lane: usize, bytes: &[u8]| {
            let mut values = args.iter().zip(bytes.chunks_exact(size_of::<T>()));
            values.all(|(&value, bytes)| bytemuck::bytes_of(&warp.registers.read::<T>(value)[lane]) == bytes)
        };
        let addresses = &mut address.of_lanes(warp, args[count]);
        let access = Access::Write(&is_stored);
        let mut places = block.places(address.space, addresses, active, count * size_of::<T>(), access)?;
        for (index, &value) in args[..count].iter().enumerate() {
            let values = warp.registers.read::<T>(value);
            for_each_lane(active, |lane| places.set(lane, index, values[lane]));
        }
        Ok(())
    })
}

pub(super) fn copy_async(d: &mut Decoder) -> Result {
    d.require(&["async"])?;
    let kind = d.require(&["ca", "cg", "commit_group", "wait_group", "wait_all"])?;
    let (commit, wait) = match (kind, d.operands) {
        ("ca" | "cg", _) => return start_copy(d, kind == "cg"),
        ("commit_group", []) => (true, None),
        ("wait_group", &[Operand::Literal(Literal::Integer(newest))]) => (false, Some(newest as u32)),
        ("wait_all", []) => (true, Some(0)),
        _ => return Err(error!(Unsupported, "not with these operands")),
    };
    let synchronise = operation(move |warp, block, _, active| {
        if commit {
            warp.copies.commit(active);
        }
        if let Some(newest) = wait {
            warp.copies.wait(active, newest, block);
        }
        Ok(())
    });
    d.emit(&[], &[], synchronise);
    Ok(())
}

fn start_copy(d: &mut Decoder, only_16_bytes: bool) -> Result {
    d.take_one_of(PREFETCHES);
    ensure!([d.take_space(), d.take_space()] == [Space::Shared, Space::Global], Unsupported, "only .shared.global");
    let (to, from, size, wanted) = match d.operands {
        [to, from, size @ Operand::Literal(Literal::Integer(bytes))] => (to, from, *bytes, size),
        [to, from, Operand::Literal(Literal::Integer(bytes)), wanted] => (to, from, *bytes, wanted),
        _ => return Err(error!(Unsupported, "not with these operands")),
    };
    let (to_base, to) = d.address(to, Space::Shared)?;
    let (from_base, from) = d.address(from, Space::Global)?;
    let copy = match size {
        4 if !only_16_bytes => copy::<4>(to, from),
        8 if !only_16_bytes => copy::<8>(to, from),
        16 => copy::<16>(to, from),
        _ => return Err(error!(Invalid, "it cannot copy {size} bytes")),
    };
    let wanted = d.input(wanted, Type::U32)?;
    d.emit(&[], &[to_base, from_base, wanted], copy);
    Ok(())
}

/// Each lane reads as many bytes as its third argument says, and fills up with zeros.
fn copy<const BYTES: usize>(to: Address, from: Address) -> Operation {
    operation(move |warp, block, args, active| {
        let mut destinations = to.of_lanes(warp, args[0]);
        let mut sources = from.of_lanes(warp, args[1]);
        let wanted = warp.registers.read::<u32>(args[2]);
        let whole = active & mask_of(|lane| wanted[lane] as usize == BYTES);
        let mut data = [[0; BYTES]; WARP_SIZE];
        for lane in each_lane(active & !whole & mask_of(|lane| wanted[lane] != 0)) {
            let source = sources.0[lane];
            let wanted = wanted[lane] as usize;
            ensure!(wanted < BYTES, Fault, "lane {lane}: a source size of {wanted} in a copy of {BYTES} bytes");
            check_alignment(source, BYTES)?;
            block.global_bytes(source, &mut data[lane][..wanted])?;
        }
        if whole != 0 {
            let places = block.places(Space::Global, &mut sources, whole, BYTES, Access::Read)?;
            for_each_lane(whole, |lane| data[lane] = places.get(lane, 0));
        }
        warp.copies.start(active, &destinations.0, BYTES);
        let mut places = block.places(Space::Shared, &mut destinations, active, BYTES, Access::Copy)?;
        for_each_lane(active, |lane| places.set(lane, 0, data[lane]));
        Ok(())
    })
}
