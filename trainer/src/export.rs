//! The library side of `merge` and `convert`.
