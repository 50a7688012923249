//! Frozen embeddings. They stay on the host as they are stored, and only the rows that are used are ever read.

use anyhow::Result;
use vlft_ops::{Engine, Var};
use vlft_weights::{LogicalWeight, Role, TensorSpec};

use crate::registry::{Destination, Scope, Slot};

pub(crate) struct Embedding {
    pub(crate) spec: TensorSpec,
    values: Slot<LogicalWeight>,
}

impl Embedding {
    pub(crate) fn new(scope: &Scope, rows: usize, width: usize) -> Self {
        let scope = scope.at("weight");
        let spec = TensorSpec { name: scope.name.clone(), shape: vec![rows, width], role: Role::Plain };
        Self { values: scope.declare(&spec.shape, spec.role, Destination::Embedding), spec }
    }

    /// Frees the pages that look-ups have touched.
    pub(crate) fn release(&self) {
        self.values.get().inspect(|table| table.release());
    }

    /// Each row of the result is a weighted sum of the table's rows; zero, for none.
    pub(crate) fn blend<B>(&self, engine: &Engine, blends: impl Iterator<Item = B>) -> Result<Var>
    where
        B: IntoIterator<Item = (usize, f32)>,
    {
        let table = self.values.loaded()?;
        let width = self.spec.shape[1];
        let mut values = Vec::new();
        let mut row = vec![0.0; width];
        for blend in blends {
            let start = values.len();
            values.resize(start + width, 0.0);
            for (index, weight) in blend {
                table.decode_rows(index..index + 1, &mut row)?;
                values[start..].iter_mut().zip(&row).for_each(|(sum, value)| *sum += weight * value);
            }
        }
        let rows = values.len() / width;
        Ok(Var::constant(engine.tensor::<f32>(values, (rows, width))?))
    }
}
