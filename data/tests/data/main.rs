//! Each ordinary file must give what its clean twin gives, and any other a message with its place and cause.

mod harness;
mod images;
mod json;
mod layouts;
mod seeds;
mod tables;
mod templates;
