//! The tensor-core instructions.
//!
//! Their unit is an 8x8 matrix of 16-bit values in one register. Lane `4g + t` holds columns `2t` and `2t + 1` of
//! row `g`, so the register, read across the warp, is the matrix in row-major order.

use bytemuck::cast;

use crate::Result;
use crate::decode::decoder::Decoder;
use crate::decode::lanewise::{operation, with_type};
use crate::error::ensure;
use crate::machine::{ALL_LANES, Access, Action, Lanes, Mask, Members, Operation, WARP_SIZE, lanes, permute};
use crate::numeric::Narrow;
use crate::ptx::{Space, Type};

const ROW_BYTES: usize = 16;
type Rows = [[u32; ROW_BYTES / 4]; 8];

fn whole_warp(active: Mask) -> Result {
    ensure!(active == ALL_LANES, Fault, "it needs the whole warp, and has only lanes {active:#010x}");
    Ok(())
}

pub(super) fn mma(d: &mut Decoder) -> Result {
    for modifier in ["sync", "aligned", "row", "col"] {
        d.require(&[modifier])?;
    }
    let depth = if d.require(&["m16n8k16", "m16n8k8"])? == "m16n8k16" { 2 } else { 1 };
    let types = [d.take_type()?, d.take_type()?, d.take_type()?, d.take_type()?];
    ensure!(types == [Type::F32, types[1], types[1], Type::F32], Unsupported, "only with .f32 accumulators");
    let run = with_type!(types[1], [F16, Bf16], T => if depth == 2 { multiply::<T, 2>() } else { multiply::<T, 1>() });

    let [result, a, b, c] = d.exactly()?;
    let inputs = [d.inputs(c, Type::F32, 4)?, d.inputs(a, Type::U32, 2 * depth)?, d.inputs(b, Type::U32, depth)?];
    d.skew_outputs(Type::F32);
    let outputs = d.outputs(result, Type::F32, 4)?;
    d.emit_action(&outputs, &inputs.concat(), Action::Together(Members::WholeWarp, run));
    Ok(())
}

/// D = A B + C, with `DEPTH` 8x8 matrices along k.
///
/// A's registers are its upper and lower matrix for each step along k. B's are one matrix a step, whose rows are B's
/// columns. Lane `4g + t` accumulates columns `2t` and `2t + 1` of row `g`, and then of row `g + 8`.
fn multiply<T: Narrow, const DEPTH: usize>() -> Operation {
    operation(|warp, _, args, active| {
        whole_warp(active)?;
        let registers = &mut warp.registers;
        let mut sums = [[0.0; WARP_SIZE]; 4];
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = registers.read(args[4 + index]);
        }
        for step in 0..DEPTH {
            let a = [registers.read(args[8 + 2 * step]), registers.read(args[9 + 2 * step])];
            let b = registers.read(args[8 + 2 * DEPTH + step]);
            for pair in 0..4 {
                accumulate::<T>(&mut sums, a, b, pair);
            }
        }
        for (index, sum) in sums.iter().enumerate() {
            registers.write(args[index], ALL_LANES, *sum);
        }
        Ok(())
    })
}

/// Adds the products for two neighbouring k, which are the `pair`th word of a row.
#[inline(always)]
fn accumulate<T: Narrow>(sums: &mut [Lanes<f32>; 4], a: [Lanes<u32>; 2], b: Lanes<u32>, pair: u32) {
    let of_row = lanes(|lane| lane as u32 / 4 * 4 + pair);
    let of_column = lanes(|lane| lane as u32 % 4 * 8 + pair);
    let rows = [permute(a[0], of_row), permute(a[1], of_row)];
    let columns = [permute(b, of_column), permute(b, lanes(|lane| of_column[lane] + 4))];
    let add = |sum: &Lanes<f32>, row: &Lanes<u32>, column: &Lanes<u32>| {
        lanes(|lane| {
            let with_first = T::decode(row[lane]).mul_add(T::decode(column[lane]), sum[lane]);
            T::decode(row[lane] >> 16).mul_add(T::decode(column[lane] >> 16), with_first)
        })
    };
    *sums = [
        add(&sums[0], &rows[0], &columns[0]),
        add(&sums[1], &rows[0], &columns[1]),
        add(&sums[2], &rows[1], &columns[0]),
        add(&sums[3], &rows[1], &columns[1]),
    ];
}

/// The number of matrices that `ldmatrix` or `stmatrix` moves, and whether it transposes them.
fn shape(d: &mut Decoder) -> Result<(usize, bool)> {
    for modifier in ["sync", "aligned", "m8n8", "b16"] {
        d.require(&[modifier])?;
    }
    let count = match d.require(&["x1", "x2", "x4"])? {
        "x1" => 1,
        "x2" => 2,
        _ => 4,
    };
    Ok((count, d.take("trans")))
}

/// Lane `8m + r` has the address of row `r` of matrix `m`.
fn address_lanes(count: usize) -> Mask {
    ALL_LANES >> (32 - 8 * count)
}

#[inline(always)]
fn transpose_if(transposed: bool, matrix: Lanes<u32>) -> Lanes<u32> {
    if !transposed {
        return matrix;
    }
    // Lane `4g + t` wants column `g` of rows `2t` and `2t + 1`.
    let word_of_row = |odd: u32| permute(matrix, lanes(|lane| (lane as u32 % 4 * 2 + odd) * 4 + lane as u32 / 8));
    let low = word_of_row(0);
    let high = word_of_row(1);
    let shifts = lanes(|lane| lane as u32 / 4 % 2 * 16);
    lanes(|lane| (low[lane] >> shifts[lane]) & 0xffff | (high[lane] >> shifts[lane]) << 16)
}

pub(super) fn load(d: &mut Decoder) -> Result {
    let (count, transposed) = shape(d)?;
    let space = d.take_space();
    let [results, address] = d.exactly()?;
    let (base, address) = d.address(address, space)?;
    let results = d.outputs(results, Type::U32, count)?;
    let address = address.in_shared();
    let run = operation(move |warp, block, args, active| {
        whole_warp(active)?;
        let addresses = &mut address.of_lanes(warp, args[count]);
        let places = block.places(Space::Shared, addresses, address_lanes(count), ROW_BYTES, Access::Read)?;
        for (matrix, &result) in args[..count].iter().enumerate() {
            let mut rows = Rows::default();
            rows.iter_mut().enumerate().for_each(|(index, row)| *row = places.get(8 * matrix + index, 0));
            warp.registers.write(result, ALL_LANES, transpose_if(transposed, cast(rows)));
        }
        Ok(())
    });
    d.emit_action(&results, &[base], Action::Together(Members::WholeWarp, run));
    Ok(())
}

pub(super) fn store(d: &mut Decoder) -> Result {
    let (count, transposed) = shape(d)?;
    let space = d.take_space();
    let [address, values] = d.exactly()?;
    let (base, address) = d.address(address, space)?;
    let mut inputs = d.inputs(values, Type::U32, count)?;
    let address = address.in_shared();
    let run = operation(move |warp, block, args, active| {
        whole_warp(active)?;
        let mut matrices = [Rows::default(); 4];
        for (matrix, &value) in matrices.iter_mut().zip(&args[..count]) {
            *matrix = cast(transpose_if(transposed, warp.registers.read(value)));
        }
        let rows = &matrices.as_flattened()[..8 * count];
        let is_stored = |lane: usize, bytes: &[u8]| bytemuck::bytes_of(&rows[lane]) == bytes;
        let addresses = &mut address.of_lanes(warp, args[count]);
        let access = Access::Write(&is_stored);
        let mut places = block.places(Space::Shared, addresses, address_lanes(count), ROW_BYTES, access)?;
        rows.iter().enumerate().for_each(|(lane, &row)| places.set(lane, 0, row));
        Ok(())
    });
    inputs.push(base);
    d.emit_action(&[], &inputs, Action::Together(Members::WholeWarp, run));
    Ok(())
}
