//! What a run is given: the base model, an adapter to start from, and the examples with their vision features.

pub(crate) mod adapter;
pub(crate) mod base;
pub(crate) mod data;
pub(crate) mod features;
pub(crate) mod metadata;
pub(crate) mod sampler;
pub(crate) mod schema;
