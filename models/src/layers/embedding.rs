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
        Self::of_tensor(&scope.at("weight"), &[rows, width])
    }

    /// The tensor with the scope's own name. In a stack of tables, the rows are numbered on through all of them.
    pub(crate) fn of_tensor(scope: &Scope, shape: &[usize]) -> Self {
        let spec = TensorSpec { name: scope.name.clone(), shape: shape.to_vec(), role: Role::Plain };
        Self { values: scope.declare(&spec.shape, spec.role, Destination::Embedding), spec }
    }

    /// Unmaps the file's pages that look-ups have read.
    pub(crate) fn release(&self) {
        self.values.get().inspect(|table| table.release());
    }

    /// Each of the `rows` is the sum of the table's rows that `terms(row)` lists as (index, weight), or zero for none.
    pub(crate) fn weighted_rows<T>(&self, engine: &Engine, rows: usize, terms: impl Fn(usize) -> T) -> Result<Var>
    where
        T: IntoIterator<Item = (usize, f32)>,
    {
        let width = self.spec.shape[self.spec.shape.len() - 1];
        let look_up = || {
            let table = self.values.loaded()?;
            let mut sums = vec![0.0; rows * width];
            let mut table_row = vec![0.0; width];
            for (row, sum) in sums.chunks_mut(width).enumerate() {
                for (index, weight) in terms(row) {
                    table.decode_rows(index..index + 1, &mut table_row)?;
                    sum.iter_mut().zip(&table_row).for_each(|(sum, value)| *sum += weight * value);
                }
            }
            Ok(sums)
        };
        Ok(Var::constant(engine.tensor_with((rows, width), look_up)?))
    }
}
