//! What a user is shown: the reports, the model card, the progress bar and the serving commands.

mod acceptance;
pub(crate) mod answers;
mod card;
mod chart;
mod examples;
pub(crate) mod llama_cpp;
mod page;
mod pictures;
pub(crate) mod progress;
mod run;
mod score_table;
pub(crate) mod serving;
pub(crate) mod sweep;

pub(crate) use card::model_card;
pub(crate) use examples::Card;
pub(crate) use page::shareable;
pub(crate) use run::{RunReport, Status};
