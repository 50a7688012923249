//! Each ordinary file must give what its clean twin gives, and any other a message with its place and cause.

mod fields;
mod folders;
mod harness;
mod image_paths;
mod images;
mod json;
mod layouts;
mod markers;
mod seeds;
mod splits;
mod tables;
mod templates;
mod workbooks;
