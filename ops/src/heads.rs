//! Between attention's projections and its scores: RMSNorm and RoPE on each head, for q, k and v in one pass.

use anyhow::Result;
use vlft_kernels::Heads;

use crate::backend::{HeadsBackward, HeadsForward};
use crate::{Engine, Norm, RotaryEmbedding, Tape, Tensor, Var};

/// The outputs of attention's input projections.
#[expect(clippy::large_enum_variant, reason = "a value lives only on the stack, for one call")]
pub enum Projected {
    Separate([Var; 3]),
    /// One matrix, whose rows are q, k and v in three equal parts.
    Joined(Var),
}

/// What is applied to each head of a matrix.
#[derive(Default)]
pub struct HeadTransform {
    /// An RMSNorm.
    pub norm: Option<Norm>,
    pub rotary: Option<RotaryEmbedding>,
}

pub struct HeadTransforms {
    pub head_dim: usize,
    /// For the queries and for the keys.
    pub parts: [HeadTransform; 2],
}

impl HeadTransforms {
    pub fn none(head_dim: usize) -> Self {
        Self { head_dim, parts: Default::default() }
    }
}

impl RotaryEmbedding {
    /// `angle(row, pair)` is in radians. Only the first `pairs` pairs of each head are rotated.
    pub fn new(
        engine: &Engine,
        [rows, pairs]: [usize; 2],
        sections: usize,
        angle: impl Fn(usize, usize) -> f32,
    ) -> Result<Self> {
        let mut sines = Vec::new();
        let cos = engine.tensor_with((rows, pairs), || {
            let cosines;
            (sines, cosines) = (0..rows * pairs).map(|at| angle(at / pairs, at % pairs).sin_cos()).unzip();
            Ok(cosines)
        })?;
        Ok(Self { cos, sin: engine.tensor_with((rows, pairs), || Ok(sines))?, sections })
    }
}

impl Projected {
    /// The matrix that holds q, k or v, for `part` 0, 1 or 2.
    pub(crate) fn matrix(&self, part: usize) -> &Var {
        match self {
            Self::Separate(parts) => &parts[part],
            Self::Joined(qkv) => qkv,
        }
    }

    pub(crate) fn heads(&self, part: usize, transforms: &HeadTransforms) -> Heads<Tensor> {
        let x = self.matrix(part);
        let (first_col, columns) = match self {
            Self::Separate(_) => (0, x.width()),
            Self::Joined(_) => (part * x.width() / 3, x.width() / 3),
        };
        let norm = transforms.parts.get(part).and_then(|transform| transform.norm.as_ref());
        let rotary = transforms.parts.get(part).and_then(|transform| transform.rotary.as_ref());
        Heads {
            rows: x.rows(),
            width: x.width(),
            first_col,
            count: columns / transforms.head_dim,
            head_dim: transforms.head_dim,
            norm_weight: norm.map(|norm| norm.weight.clone()),
            eps: norm.map_or(0.0, |norm| norm.eps),
            angles: rotary.map(|rotary| [rotary.cos.clone(), rotary.sin.clone()]),
            sections: rotary.map_or(1, |rotary| rotary.sections),
        }
    }
}

impl Tape {
    /// Returns q, k and v. One that is a matrix of its own and has no transform is not copied.
    pub fn prepare_heads(&self, projected: Projected, transforms: &HeadTransforms) -> Result<[Var; 3]> {
        let is_joined = matches!(projected, Projected::Joined(_));
        let last_changed = transforms.parts.iter().rposition(|part| part.norm.is_some() || part.rotary.is_some());
        let changed = if is_joined { 3 } else { last_changed.map_or(0, |part| part + 1) };
        let inputs = [0, 1, 2].map(|part| projected.matrix(part));
        let mut outputs = inputs.map(Var::clone);
        if changed == 0 {
            return Ok(outputs);
        }
        let heads = Vec::from_iter((0..changed).map(|part| projected.heads(part, transforms)));
        for ((output, x), heads) in outputs.iter_mut().zip(inputs).zip(&heads) {
            *output =
                x.with_value(self.engine().output_as(&x.value, (heads.rows, heads.columns().len()))?.into_tensor());
        }
        let jobs = heads.iter().zip(inputs).zip(&outputs);
        let jobs = jobs.map(|((heads, x), out)| HeadsForward { heads, x: &x.value, to: None, out: &out.value });
        self.backend().prepare_heads(&Vec::from_iter(jobs))?;

        let saved = Vec::from_iter(
            heads.iter().zip(inputs).map(|(heads, x)| heads.norm_weight.as_ref().map(|_| x.value.clone())),
        );
        let gradients = inputs.map(|x| x.gradient.clone());
        self.record_all(
            &mut outputs[..changed],
            |part| inputs[part].has_gradient(),
            move |engine, dys| {
                // Attention gives all three a gradient, so a joined matrix gets one in every column.
                let distinct = gradients[..if is_joined { 1 } else { changed }].iter();
                let sums =
                    distinct.map(|dx| dx.as_ref().map(|dx| dx.sum(engine)).transpose()).collect::<Result<Vec<_>>>()?;
                let jobs = dys.iter().zip(sums.iter().cycle()).enumerate().filter_map(|(part, (dy, dx))| {
                    Some(HeadsBackward {
                        heads: &heads[part],
                        x: saved[part].as_ref(),
                        dy: &dy.as_ref()?.value,
                        dx: dx.as_ref()?,
                    })
                });
                engine.backend.prepare_heads_backward(&Vec::from_iter(jobs))
            },
        );
        Ok(outputs)
    }
}
