//! Starts a project: on the sample invoices, or on the user's own labels.

mod image_size;
mod own_data;
mod recipes;
mod sample;

pub use own_data::{Project, init_for_data};
pub use sample::init;

const CONFIG: &str = "invoice.toml";
