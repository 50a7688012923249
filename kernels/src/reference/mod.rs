//! Each kernel as plain loops that sum in `f64`: what the tuned kernels are held against.
//!
//! A function has the name, the arguments and the effect of the [`crate::Cpu`] method.

mod attention;
mod delta_net;
mod elementwise;
mod matmul;
mod rows;
mod softmax;

pub use attention::*;
pub use delta_net::*;
pub use elementwise::*;
pub use matmul::*;
pub use rows::*;
pub use softmax::{cross_entropy, route, route_backward};
