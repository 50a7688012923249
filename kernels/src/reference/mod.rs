//! Each kernel as plain loops that sum in `f64`: what the tuned kernels are held against.
//!
//! A function has the name, the arguments and the effect of the [`crate::Cpu`] method.

mod attention;
mod delta_net;
mod elementwise;
mod matmul;
mod softmax;

pub use attention::{attention, attention_backward, cached_attention};
pub use delta_net::{delta_net, delta_net_backward};
pub use elementwise::{
    activate, activate_backward, adamw, dropout, norm, norm_backward, rotate, weighted_swiglu, weighted_swiglu_backward,
};
pub use matmul::{matmul, outer_products};
pub use softmax::{cross_entropy, route, route_backward};
