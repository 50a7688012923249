//! The library side of `inspect`.
