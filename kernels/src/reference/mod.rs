//! Each kernel as plain loops that sum in `f64`. The tuned kernels are tested against these.
//!
//! Each function has the same name, arguments and effect as a method of [`crate::Cpu`] or of a GPU, which
//! documents it.

mod attention;
mod delta_net;
mod elementwise;
mod heads;
mod indexer;
mod matmul;
mod rows;
mod softmax;
mod streams;

pub use attention::*;
pub use delta_net::*;
pub use elementwise::*;
pub use heads::*;
pub use indexer::*;
pub use matmul::*;
pub use rows::*;
pub use softmax::{cross_entropy, most_likely, route, route_backward, route_by_sigmoid};
pub use streams::*;
