//! Computes the SVG coordinates of a line chart over the steps.

use serde::Serialize;

/// The plotting area, within the template's view box of 420 by 220.
const LEFT: f64 = 52.0;
const RIGHT: f64 = 408.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 196.0;
/// A longer curve is averaged down to this many points.
const MAX_POINTS: usize = 360;

#[derive(Serialize)]
pub(super) struct Chart {
    title: &'static str,
    line: String,
    /// Each dot's position and tooltip.
    dots: Vec<([f64; 2], String)>,
    x_ticks: Vec<(f64, String)>,
    y_ticks: Vec<(f64, String)>,
}

impl Chart {
    /// `line` and `dots` are steps with their values. Both axes start at zero.
    pub(super) fn new(title: &'static str, steps: usize, line: &[[f64; 2]], dots: &[[f64; 2]]) -> Self {
        let mean =
            |part: &[[f64; 2]]| [0, 1].map(|axis| part.iter().map(|at| at[axis]).sum::<f64>() / part.len() as f64);
        let line: Vec<_> = line.chunks(line.len().div_ceil(MAX_POINTS).max(1)).map(mean).collect();
        let highest = line.iter().chain(dots).map(|at| at[1]).fold(0.0, f64::max);
        let x_spacing = tick_spacing(steps as f64).max(1.0);
        let y_spacing = tick_spacing(highest);
        let width = steps as f64;
        let height = (highest / y_spacing).ceil().max(1.0) * y_spacing;
        let position = |[x, y]: [f64; 2]| {
            [LEFT + (RIGHT - LEFT) * x / width, BOTTOM - (BOTTOM - TOP) * y / height]
                .map(|at| (at * 10.0).round() / 10.0)
        };
        let ticks = |unit: f64, end: f64| (0..=(end / unit + 1e-9) as usize).map(move |tick| tick as f64 * unit);
        Self {
            title,
            line: line.iter().map(|&at| position(at)).map(|[x, y]| format!("{x},{y} ")).collect(),
            dots: dots.iter().map(|&[x, y]| (position([x, y]), format!("step {x}: {y:.4}"))).collect(),
            x_ticks: ticks(x_spacing, width).map(|x| (position([x, 0.0])[0], x.to_string())).collect(),
            y_ticks: ticks(y_spacing, height).map(|y| (position([0.0, y])[1], label(y, y_spacing))).collect(),
        }
    }
}

/// The smallest of 1, 2 and 5 times a power of ten that cuts `range` into at most five parts.
fn tick_spacing(range: f64) -> f64 {
    let least = if range.is_normal() { range / 5.0 } else { 0.2 };
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= least).unwrap_or(10.0) * power
}

fn label(value: f64, unit: f64) -> String {
    match unit {
        _ if value == 0.0 => "0".into(),
        0.001..1e5 => format!("{value:.*}", (-unit.log10() - 1e-9).ceil().max(0.0) as usize),
        _ => format!("{value:.1e}").replace(".0e", "e"),
    }
}
