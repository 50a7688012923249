//! A frozen matmul, with its bias, residual and LoRA update summed into one output.

use anyhow::Result;
use candle_core::DType;
use vlft_kernels::Dtype;

use crate::backend::{Mask, Product, Sum};
use crate::var::Gradient;
use crate::{Engine, Grouping, Tape, Tensor, Var, Weight};

/// `y = residual + x Wᵀ + bias + scale · dropout(x) Aᵀ Bᵀ`
pub struct Linear<'a> {
    pub weight: &'a Weight,
    pub bias: Option<&'a Tensor>,
    pub low_rank: Option<&'a LowRank>,
    pub residual: Option<&'a Var>,
    pub grouping: Grouping,
    /// Multiply in `f32` whatever the engine's type: for routers, whose choices rounding would flip.
    pub exact: bool,
}

/// A LoRA update. In a stack, each matrix has `rank` consecutive rows of both factors.
#[derive(Clone)]
pub struct LowRank {
    /// `A`: [matrices * rank, inputs]
    pub a: Var,
    /// `Bᵀ`: [matrices * rank, outputs]
    pub b: Var,
    pub scale: f32,
    /// Applies to inputs that have row keys.
    pub dropout: f32,
    /// Gives each module a mask of its own.
    pub dropout_key: u64,
}

impl<'a> Linear<'a> {
    pub fn new(weight: &'a Weight) -> Self {
        Self { weight, bias: None, low_rank: None, residual: None, grouping: Grouping::default(), exact: false }
    }
}

impl Tape {
    pub fn linear(&self, x: &Var, linear: Linear) -> Result<Var> {
        let (engine, Linear { weight, residual, grouping, .. }) = (self.engine(), &linear);
        engine.check_stop()?;
        let (exact, shape) = (linear.exact, (grouping.output_rows(x.rows()), weight.shape[1]));
        let (dtype, input) = if exact { (Dtype::F32, x.value.clone()) } else { (engine.dtype, x.compacted(engine)?) };
        let y = match residual {
            Some(residual) => Sum::onto(self.backend().copy(&residual.value)?),
            None if exact => engine.output(shape)?,
            None => engine.compact_output(shape)?,
        };
        let add_frozen = || {
            self.backend().matmul(&input, weight, Product::Transposed, grouping, dtype, &y)?;
            linear.bias.map_or(Ok(()), |bias| self.backend().add_bias(bias, &y))
        };
        let add_update =
            || linear.low_rank.map(|factors| Update::forward(engine, factors, x, grouping, &y)).transpose();
        // Added to a product that has been rounded to bf16, a small update would be lost.
        let update = if y.dtype() == DType::BF16 {
            add_update().and_then(|update| add_frozen().map(|()| update))?
        } else {
            add_frozen().and_then(|()| add_update())?
        };

        let (dx, d_residual) = (x.gradient.clone(), residual.and_then(|residual| residual.gradient.clone()));
        let needed = update.is_some() || dx.is_some() || d_residual.is_some();
        let (weight, grouping) = (linear.weight.clone(), grouping.clone());
        let like = residual.filter(|_| grouping.scatter).unwrap_or(x);
        let mut out = self.record(y.into_tensor(), like, needed, move |engine, dy| {
            engine.check_stop()?;
            let dx = dx.map(|dx| dx.sum(engine)).transpose()?;
            let rounded = if exact { dy.clone() } else { engine.compacted(&dy)? };
            if let Some(dx) = &dx {
                engine.backend.matmul(&rounded, &weight, Product::Plain, &grouping.reversed(), dtype, dx)?;
            }
            if let Some(update) = update {
                update.backward(engine, &grouping, &rounded, dx.as_ref())?;
            }
            d_residual.map_or(Ok(()), |gradient| gradient.add(engine, dy))
        });
        if linear.grouping.gather {
            out.row_keys = None;
        }
        Ok(out)
    }
}

/// What a LoRA update keeps for its backward step.
struct Update {
    factors: LowRank,
    x: Tensor,
    mask: Option<Mask>,
    /// `h = scale · dropout(x) Aᵀ`: [product rows, rank]
    narrow: Tensor,
}

impl Update {
    fn forward(engine: &Engine, factors: &LowRank, x: &Var, grouping: &Grouping, y: &Sum) -> Result<Self> {
        let mask = x.row_keys.as_ref().filter(|_| factors.dropout > 0.0).map(|keys| Mask {
            probability: factors.dropout,
            module_key: factors.dropout_key,
            row_keys: keys.device.clone(),
        });
        let (x, to_y) = (x.compacted(engine)?, grouping.without_gather());
        let narrow = narrowed(engine, &masked(engine, mask.as_ref(), &x)?, &factors.a, factors.scale, grouping)?;
        engine.backend.factor_matmul(&narrow, &factors.b.value, Product::Plain, &to_y, engine.dtype, y)?;
        Ok(Self { factors: factors.clone(), x, mask, narrow })
    }

    /// `dBᵀ = hᵀ dy`, and with `g = scale · dy B`: `dA = gᵀ dropout(x)` and `dx = dropout(g A)`.
    fn backward(self, engine: &Engine, grouping: &Grouping, dy: &Tensor, dx: Option<&Sum>) -> Result<()> {
        let (backend, LowRank { a, b, scale, .. }, back) = (&engine.backend, &self.factors, grouping.reversed());
        backend.outer_products(&self.narrow, dy, &back, &Gradient::sum_or_scratch(b, engine)?)?;
        let g = narrowed(engine, dy, b, *scale, &back)?;
        let x = masked(engine, self.mask.as_ref(), &self.x)?;
        backend.outer_products(&g, &x, grouping, &Gradient::sum_or_scratch(a, engine)?)?;
        let widen =
            |out: &Sum| backend.factor_matmul(&g, &a.value, Product::Plain, &back.without_gather(), engine.dtype, out);
        match (dx, &self.mask) {
            (None, _) => Ok(()),
            (Some(dx), None) => widen(dx),
            (Some(dx), Some(mask)) => {
                let unmasked = engine.compact_output(dx.shape())?;
                widen(&unmasked)?;
                backend.dropout(mask, &unmasked, dx)
            }
        }
    }
}

/// `scale · wide · factorᵀ`, in the product's row order.
fn narrowed(engine: &Engine, wide: &Tensor, factor: &Var, scale: f32, grouping: &Grouping) -> Result<Tensor> {
    let grouping = grouping.without_scatter();
    let shape = (grouping.output_rows(wide.dims()[0]), factor.rows() / grouping.matrices());
    let (product, scaled) = (engine.output(shape)?, engine.output(shape)?);
    engine.backend.factor_matmul(wide, &factor.value, Product::Transposed, &grouping, engine.dtype, &product)?;
    engine.backend.add_scaled(&product, scale, &scaled)?;
    Ok(scaled.into_tensor())
}

fn masked(engine: &Engine, mask: Option<&Mask>, x: &Tensor) -> Result<Tensor> {
    let Some(mask) = mask else { return Ok(x.clone()) };
    let out = engine.output_like(x)?;
    engine.backend.dropout(mask, x, &out)?;
    Ok(out.into_tensor())
}
