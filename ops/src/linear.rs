//! Frozen matmuls, each with its bias, residual and LoRA update summed into one output.

use anyhow::Result;
use candle_core::DType;
use vlft_kernels::{Activation, Dtype};

use crate::backend::{Addends, Direction, Grouping, LoraDown, LoraOuter, Mask, Masked, Part, Product, Update};
use crate::var::Gradient;
use crate::{Engine, Tape, Tensor, Var, Weight};

/// `y = residual + x Wᵀ + bias + scale · dropout(x) Aᵀ Bᵀ`
#[derive(Clone, Copy)]
pub struct Linear<'a> {
    pub weight: &'a Weight,
    pub bias: Option<&'a Tensor>,
    pub low_rank: Option<&'a LowRank>,
    pub residual: Option<&'a Var>,
    /// Multiplies an `f32` input in `f32` whatever the compute type: for gates, which are sensitive to rounding.
    pub in_f32: bool,
}

/// A LoRA update. For experts, each has `rank` consecutive rows of both factors.
#[derive(Clone)]
pub struct LowRank {
    /// `A`: [matrices * rank, inputs]
    pub a: Var,
    /// `Bᵀ`: [matrices * rank, outputs]
    pub b: Var,
    pub scale: f32,
    /// The probability. Dropout applies only to inputs that have row keys, and is zero for experts.
    pub dropout: f32,
    /// Makes the mask differ from module to module.
    pub dropout_key: u64,
}

impl<'a> Linear<'a> {
    pub fn new(weight: &'a Weight) -> Self {
        Self { weight, bias: None, low_rank: None, residual: None, in_f32: false }
    }
}

impl Tape {
    pub fn linear(&self, x: &Var, linear: Linear) -> Result<Var> {
        self.linears(x, [linear]).map(|[y]| y)
    }

    /// Matmuls of one input, such as the projections to q, k and v, which read it once. They agree in `in_f32`.
    pub fn linears<const N: usize>(&self, x: &Var, linears: [Linear; N]) -> Result<[Var; N]> {
        let (matmuls, input) = Matmuls::new(self.engine(), x, &linears, Grouping::default())?;
        let stored_as = if linears[0].residual.is_some() { DType::F32 } else { input.dtype };
        let values = matmuls
            .forward(self, &input, &linears, |parts, product| self.backend().linear(parts, product, stored_as))?;
        let mut outputs = std::array::from_fn(|index| x.with_value(values[index].clone()));

        let dx = x.gradient.clone();
        let d_residuals = linears.map(|linear| linear.residual.and_then(|residual| residual.gradient.clone()));
        let needed: [_; N] =
            std::array::from_fn(|at| dx.is_some() || linears[at].low_rank.is_some() || d_residuals[at].is_some());
        self.record_all(
            &mut outputs,
            |index| needed[index],
            move |engine, dys| {
                matmuls.add_input_gradient(engine, &dys, dx)?;
                let mut residuals = d_residuals.into_iter().zip(dys).filter_map(|(gradient, dy)| gradient.zip(dy));
                residuals.try_for_each(|(gradient, dy)| gradient.add(engine, dy.value))
            },
        );
        Ok(outputs)
    }

    /// `activation(linear(x))`. Where no gradient needs the matmul's output, it is never stored.
    pub fn activated_linear(&self, x: &Var, linear: Linear, activation: Activation) -> Result<Var> {
        let is_constant = linear.low_rank.is_none() && linear.residual.is_none() && !x.has_gradient();
        if !is_constant {
            return self.activate(&self.linear(x, linear)?, activation);
        }
        let (matmuls, input) = Matmuls::new(self.engine(), x, &[linear], Grouping::default())?;
        let activated =
            |parts: &[Part], product: &Product| self.backend().linear_activated(parts[0], product, activation);
        Ok(x.with_value(matmuls.forward(self, &input, &[linear], activated)?))
    }
}

/// Matmuls of one input, with all that their backward step needs.
pub(crate) struct Matmuls {
    product: Product,
    in_f32: bool,
    weights: Vec<Weight>,
    /// One for each weight.
    loras: Vec<Option<Lora>>,
}

struct Lora {
    factors: LowRank,
    input: Masked,
    /// `h = scale · dropout(x) Aᵀ`: [rows, rank]
    narrow: Tensor,
}

impl Matmuls {
    /// Runs the LoRA updates' first matmuls. Also returns `x` in the type that the frozen matmuls read.
    pub(crate) fn new(engine: &Engine, x: &Var, linears: &[Linear], rows: Grouping) -> Result<(Self, Tensor)> {
        engine.check_stop()?;
        let in_f32 = linears[0].in_f32;
        assert!(linears.iter().all(|linear| linear.in_f32 == in_f32));
        assert!(!in_f32 || x.value.dtype == DType::F32, "an f32 matmul was given a rounded input");
        let (dtype, input) = if in_f32 { (Dtype::F32, x.value.clone()) } else { (engine.dtype, x.compacted(engine)?) };
        let product = Product { rows, dtype };

        let masked = |factors: &LowRank| {
            let mask = x.row_keys.as_ref().filter(|_| factors.dropout > 0.0).map(|keys| Mask {
                probability: factors.dropout,
                module_key: factors.dropout_key,
                row_keys: keys.device.clone(),
            });
            Masked { x: input.clone(), mask }
        };
        let adapted =
            Vec::from_iter(linears.iter().map(|linear| linear.low_rank.map(|factors| (factors, masked(factors)))));
        let jobs = adapted.iter().map(|adapted| {
            adapted.as_ref().map(|(factors, wide)| LoraDown { wide, factor: &factors.a.value, scale: factors.scale })
        });
        let narrows = lora_down(engine, jobs.collect(), &product)?;
        let loras = adapted.into_iter().zip(narrows).map(|(adapted, narrow)| {
            adapted.zip(narrow).map(|((factors, input), narrow)| Lora { factors: factors.clone(), input, narrow })
        });
        let weights = linears.iter().map(|linear| linear.weight.clone()).collect();
        Ok((Self { product, in_f32, weights, loras: loras.collect() }, input))
    }

    /// Calls `kernel` with a part for each of the `linears`, which are those of [`Matmuls::new`].
    pub(crate) fn forward<T>(
        &self,
        tape: &Tape,
        x: &Tensor,
        linears: &[Linear],
        kernel: impl FnOnce(&[Part], &Product) -> Result<T>,
    ) -> Result<T> {
        let direction = if tape.is_recording() { Direction::BothWays } else { Direction::Forward };
        let weights = self.resident_weights(x, direction)?;
        let parts = linears.iter().zip(&weights).zip(&self.loras).map(|((linear, weight), lora)| {
            let update =
                lora.as_ref().map(|lora| Update { narrow: &lora.narrow, factor: &lora.factors.b.value, mask: None });
            Part {
                x,
                weight,
                addends: Addends { residual: linear.residual.map(Var::value), bias: linear.bias, update },
            }
        });
        kernel(&Vec::from_iter(parts), &self.product)
    }

    /// The whole backward step. `dys` has each output's gradient, if the loss depends on that output.
    pub(crate) fn add_input_gradient(self, engine: &Engine, dys: &[Option<Var>], dx: Option<Gradient>) -> Result<()> {
        let kernel = dx.map(|dx| {
            move |parts: &[Part], product: &Product| {
                let dx = dx.sum(engine)?;
                // A gradient that is stored in bf16 has nothing to gain from an `f32` matmul.
                let dtype = if dx.dtype == DType::BF16 { Dtype::Bf16 } else { product.dtype };
                engine.backend.linear_backward(parts, &Product { dtype, ..product.clone() }, &dx)
            }
        });
        self.backward(engine, dys, kernel).map(drop)
    }

    /// Adds to the LoRA factors' gradients: `dBᵀ = hᵀ dy`, and with `g = scale · dy B`, `dA = gᵀ dropout(x)`.
    /// Then calls `kernel`, if any, with the parts of the input's gradient: `dy W + dropout(g A)`.
    pub(crate) fn backward<T>(
        self,
        engine: &Engine,
        dys: &[Option<Var>],
        kernel: Option<impl FnOnce(&[Part], &Product) -> Result<T>>,
    ) -> Result<Option<T>> {
        engine.check_stop()?;
        let mut reached = Vec::new();
        for (index, dy) in dys.iter().enumerate() {
            let Some(dy) = dy else { continue };
            reached.push((
                index,
                Masked { x: if self.in_f32 { dy.value.clone() } else { dy.compacted(engine)? }, mask: None },
            ));
        }
        let back = Product { rows: self.product.rows.reversed(), ..self.product };
        let jobs = reached.iter().map(|(index, dy)| {
            self.loras[*index].as_ref().map(|lora| LoraDown {
                wide: dy,
                factor: &lora.factors.b.value,
                scale: lora.factors.scale,
            })
        });
        let gs = lora_down(engine, jobs.collect(), &back)?;
        let adapted = || {
            reached.iter().zip(&gs).map(|((index, dy), g)| (*index, dy, self.loras[*index].as_ref().zip(g.as_ref())))
        };

        let mut jobs = Vec::new();
        for (_, dy, lora) in adapted() {
            let Some((Lora { factors, input, narrow }, g)) = lora else { continue };
            let [da, db] = [&factors.a, &factors.b].map(|factor| Gradient::sum_or_scratch(factor, engine));
            jobs.push(LoraOuter { narrow, wide: dy, rows: &back.rows, out: db? });
            jobs.push(LoraOuter { narrow: g, wide: input, rows: &self.product.rows, out: da? });
        }
        if !jobs.is_empty() {
            engine.backend.lora_outer(&jobs)?;
        }

        let Some(kernel) = kernel else { return Ok(None) };
        let weights = self.resident_weights(&reached[0].1.x, Direction::BothWays)?;
        let parts = adapted().map(|(index, dy, lora)| {
            let update = lora.map(|(lora, g)| Update {
                narrow: g,
                factor: &lora.factors.a.value,
                mask: lora.input.mask.as_ref(),
            });
            Part { x: &dy.x, weight: &weights[index], addends: Addends { update, ..Addends::default() } }
        });
        kernel(&Vec::from_iter(parts), &self.product).map(Some)
    }

    fn resident_weights(&self, x: &Tensor, direction: Direction) -> Result<Vec<Weight>> {
        let rows = self.product.rows.multiplied_rows(x);
        self.weights.iter().map(|weight| weight.resident(rows, direction)).collect()
    }
}

/// Runs the jobs that there are in one call, and returns each result in its job's place.
fn lora_down(engine: &Engine, jobs: Vec<Option<LoraDown>>, product: &Product) -> Result<Vec<Option<Tensor>>> {
    let has_job = Vec::from_iter(jobs.iter().map(Option::is_some));
    let jobs = Vec::from_iter(jobs.into_iter().flatten());
    let mut results = if jobs.is_empty() { Vec::new() } else { engine.backend.lora_down(&jobs, product)? }.into_iter();
    Ok(has_job.into_iter().map(|has_job| if has_job { results.next() } else { None }).collect())
}
