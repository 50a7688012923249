//! A frozen matmul, with its bias, residual and LoRA update summed into one output.

use anyhow::Result;
use candle_core::DType;
use vlft_kernels::Dtype;

use crate::backend::{Addends, Mask, Masked, Product, Update};
use crate::var::Gradient;
use crate::{Engine, Grouping, Tape, Tensor, Var, Weight};

/// `y = residual + x Wᵀ + bias + scale · dropout(x) Aᵀ Bᵀ`
pub struct Linear<'a> {
    pub weight: &'a Weight,
    pub bias: Option<&'a Tensor>,
    pub low_rank: Option<&'a LowRank>,
    pub residual: Option<&'a Var>,
    pub grouping: Grouping,
    /// Multiplies an `f32` input in `f32` whatever the compute type: for routers, whose choices rounding would flip.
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
        Self { weight, bias: None, low_rank: None, residual: None, grouping: Grouping::default(), in_f32: false }
    }
}

impl Tape {
    pub fn linear(&self, x: &Var, linear: Linear) -> Result<Var> {
        let engine = self.engine();
        let Linear { weight, bias, low_rank, residual, grouping, in_f32 } = linear;
        engine.check_stop()?;
        assert!(!in_f32 || x.value.dtype == DType::F32, "an f32 matmul was given a rounded input");
        let (dtype, input) = if in_f32 { (Dtype::F32, x.value.clone()) } else { (engine.dtype, x.compacted(engine)?) };
        let mut product = Product { weight: weight.clone(), rows: grouping.clone(), dtype };
        let lora = low_rank.map(|factors| Lora::forward(engine, factors, x, input.clone(), &product)).transpose()?;
        let update =
            lora.as_ref().map(|lora| Update { narrow: &lora.narrow, factor: &lora.factors.b.value, mask: None });
        let addends = Addends { residual: residual.map(Var::value), bias, update };
        let stored_as = if residual.is_some() { DType::F32 } else { input.dtype };
        let y = self.backend().linear(&input, &product, addends, stored_as)?;

        let dx = x.gradient.clone();
        let d_residual = residual.and_then(|residual| residual.gradient.clone());
        let needed = lora.is_some() || dx.is_some() || d_residual.is_some();
        let like = residual.filter(|_| grouping.scatter).unwrap_or(x);
        let mut out = self.record(y, like, needed, move |engine, dy| {
            engine.check_stop()?;
            let dx = dx.map(|dx| dx.sum(engine)).transpose()?;
            let rounded = if in_f32 { dy.clone() } else { engine.compacted(&dy)? };
            let g = lora.as_ref().map(|lora| lora.backward(engine, &product, &rounded)).transpose()?;
            if let Some(dx) = dx {
                // A gradient that is stored in bf16 has nothing to gain from an `f32` matmul.
                if dx.dtype == DType::BF16 {
                    product.dtype = Dtype::Bf16;
                }
                let update = lora.as_ref().zip(g.as_ref()).map(|(lora, narrow)| Update {
                    narrow,
                    factor: &lora.factors.a.value,
                    mask: lora.input.mask.as_ref(),
                });
                engine.backend.linear_backward(&rounded, &product, update, &dx)?;
            }
            d_residual.map_or(Ok(()), |gradient| gradient.add(engine, dy))
        });
        if grouping.gather {
            out.row_keys = None;
        }
        Ok(out)
    }
}

/// What a LoRA update keeps for its backward step.
struct Lora {
    factors: LowRank,
    input: Masked,
    /// `h = scale · dropout(x) Aᵀ`: [rows, rank]
    narrow: Tensor,
}

impl Lora {
    /// `input` is the value of `x`, in the type that the matmul reads.
    fn forward(engine: &Engine, factors: &LowRank, x: &Var, input: Tensor, product: &Product) -> Result<Self> {
        let mask = x.row_keys.as_ref().filter(|_| factors.dropout > 0.0).map(|keys| Mask {
            probability: factors.dropout,
            module_key: factors.dropout_key,
            row_keys: keys.device.clone(),
        });
        let input = Masked { x: input, mask };
        let narrow = engine.backend.lora_down(&input, &factors.a.value, factors.scale, &product.rows, product.dtype)?;
        Ok(Self { factors: factors.clone(), input, narrow })
    }

    /// `dBᵀ = hᵀ dy`, and with `g = scale · dy B`: `dA = gᵀ dropout(x)`. Returns `g`, for `dx = dropout(g A)`.
    fn backward(&self, engine: &Engine, product: &Product, dy: &Tensor) -> Result<Tensor> {
        let backend = &engine.backend;
        let LowRank { a, b, scale, .. } = &self.factors;
        let dy = Masked { x: dy.clone(), mask: None };
        let back = product.rows.reversed();
        backend.lora_outer(&self.narrow, &dy, &back, &Gradient::sum_or_scratch(b, engine)?)?;
        let g = backend.lora_down(&dy, &b.value, *scale, &back, product.dtype)?;
        backend.lora_outer(&g, &self.input, &product.rows, &Gradient::sum_or_scratch(a, engine)?)?;
        Ok(g)
    }
}
