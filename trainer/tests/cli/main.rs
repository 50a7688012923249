//! Runs the program as a user does, on the tiny models in tests/goldens.

mod bad_models;
mod bf16;
mod cases;
mod commands;
mod config;
mod data;
mod data_files;
mod data_properties;
mod equivalence;
mod export;
mod formats;
mod generate;
mod goldens;
mod harness;
mod held_out;
mod image_sizes;
mod inspect;
mod machine;
mod metadata;
mod modules;
mod output_folder;
mod qwen3_5;
mod ranks;
mod resume;
mod selection;
mod stored;
