//! What ranks send each other, as bytes.

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vlft_ops::{Engine, Tensor};
use vlft_weights::Array;

pub(crate) trait Message: Sized {
    fn to_bytes(&self) -> Result<Vec<u8>>;
    fn from_bytes(bytes: &[u8]) -> Result<Self>;
}

impl<T: Serialize + DeserializeOwned> Message for T {
    fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(self)?)
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(serde_json::from_slice(bytes)?)
    }
}

/// Tensors on the host, in an order that both sides know. None stands for a parameter without a gradient.
#[derive(Default)]
pub(crate) struct Arrays(pub(crate) Vec<Option<Array>>);

impl Arrays {
    pub(crate) fn of(tensors: impl IntoIterator<Item = Option<Tensor>>) -> Result<Self> {
        let array = |tensor: Tensor| Ok(Array { shape: tensor.dims().to_vec(), values: tensor.to_vec()? });
        tensors.into_iter().map(|tensor| tensor.map(array).transpose()).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn into_tensors(self, engine: &Engine) -> Result<Vec<Option<Tensor>>> {
        let tensor = |array: Array| engine.tensor(array.values, array.shape);
        self.0.into_iter().map(|array| array.map(tensor).transpose()).collect()
    }

    pub(super) fn add(&mut self, other: Self) {
        for (sum, other) in self.0.iter_mut().zip(other.0) {
            match (sum, other) {
                (Some(sum), Some(other)) => sum.values.iter_mut().zip(other.values).for_each(|(a, b)| *a += b),
                (sum @ None, other) => *sum = other,
                (Some(_), None) => {}
            }
        }
    }
}

/// A line of JSON with the shapes, then all the values.
impl Message for Arrays {
    fn to_bytes(&self) -> Result<Vec<u8>> {
        let shapes: Vec<_> = self.0.iter().map(|array| array.as_ref().map(|array| &array.shape)).collect();
        let line = serde_json::to_string(&shapes)? + "\n";
        let values = self.0.iter().flatten().map(|array| bytemuck::cast_slice(&array.values));
        Ok(Vec::from_iter([line.as_bytes()].into_iter().chain(values)).concat())
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let end = bytes.iter().position(|&byte| byte == b'\n').context("the message has no shapes")?;
        let shapes: Vec<Option<Vec<usize>>> = serde_json::from_slice(&bytes[..end])?;
        let mut rest = &bytes[end + 1..];
        let mut array = |shape: Vec<usize>| {
            let length = shape.iter().product::<usize>() * size_of::<f32>();
            let values = rest.split_off(..length).context("the message is cut short")?;
            Ok(Array { shape, values: bytemuck::pod_collect_to_vec(values) })
        };
        shapes.into_iter().map(|shape| shape.map(&mut array).transpose()).collect::<Result<_>>().map(Self)
    }
}
