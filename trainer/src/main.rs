//! The command line.

mod cli;

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::num::NonZero;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use clap::{CommandFactory, Parser};
use serde::Serialize;
use vlft::{EvalOptions, Launch, Outcome, ProcessGroup, Server, Start, Sweep, Trainer, shell};
use vlft_data::text::for_terminal;

use cli::Command;

fn main() -> ExitCode {
    let command = Command::parse();
    let launch = Launch::detect();
    cli::set_up_process(launch).and_then(|()| run(command, launch)).unwrap_or_else(|error| {
        log::error!("{error:#}");
        ExitCode::FAILURE
    })
}

fn run(command: Command, launch: Launch) -> Result<ExitCode> {
    ensure!(
        launch.ranks == 1 || matches!(command, Command::Train { .. } | Command::Check { .. } | Command::Doctor { .. }),
        "this process was started as one of {} ranks, but only train, check and doctor run on several; \
         start it alone (in a shell of srun's, unset SLURM_STEP_NUM_TASKS)",
        launch.ranks
    );
    match command {
        Command::Init { dir, data: Some(data), overrides } => print(vlft::init_for_data(&dir, &data, &overrides)?)?,
        Command::Init { dir, data: None, .. } => {
            let config = vlft::init(&dir)?;
            let next = shell::command(["vlft", "train", &shell::argument(&config)]);
            print(format_args!("wrote {} and its sample invoices; next: {next}", config.display()))?;
        }
        Command::Check { .. } if launch.rank > 0 => {}
        Command::Check { config, show, ranks, json } => {
            let ranks = ranks.map(NonZero::from).or(NonZero::new(launch.ranks)).unwrap_or(NonZero::<usize>::MIN);
            report(&vlft::check(&config.load()?, show, ranks)?, json)?;
        }
        Command::Train { config, mut resume, overwrite } => {
            let config = config.or_resume_value(&mut resume);
            let start = match resume {
                Some(checkpoint) => checkpoint.map_or(Start::Resume, Start::ResumeFrom),
                None if overwrite => Start::Overwrite,
                None => Start::Fresh,
            };
            let status = ProcessGroup::run(|group| train(Trainer::in_group(group, &config.load()?, start)?))?;
            return Ok(status.unwrap_or(ExitCode::SUCCESS));
        }
        Command::Sweep { config, tries, overwrite, json, .. } => return sweep(config.sweep(&tries, overwrite)?, json),
        Command::Eval { config, source, data, generate, predictions, sampling, json } => {
            let mut options = EvalOptions::default();
            options.source = source.into();
            options.data = data;
            options.generate = generate;
            options.predictions = predictions;
            report(&vlft::evaluate(&config.load_for_inference(sampling)?, options)?, json)?;
        }
        Command::Generate { config, images, source, prompt, sampling, json } => {
            report(
                &vlft::generate(&config.load_for_inference(sampling)?, source.into(), prompt.as_deref(), &images)?,
                json,
            )?;
        }
        Command::Predict { config, inputs, out, source, sampling, json } => {
            let predicted = vlft::predict(&config.load_for_inference(sampling)?, source.into(), &inputs, &out)?;
            report(&predicted, json)?;
            let failed = predicted.failed;
            ensure!(
                failed == 0,
                "documents without an answer: {failed}; mend the causes above, and the same command adds them"
            );
        }
        Command::Serve { config, source, options, sampling } => {
            let server = Server::new(&config.load_for_inference(sampling)?, source.into(), &options)?;
            print(format_args!("serving {} at http://{}/v1", server.models().join(" and "), server.address()?))?;
            server.run()?;
        }
        Command::Compare { a, b, json } => report(&vlft::compare(&a, &b)?, json)?,
        Command::Export(command) => return command.run(),
        Command::Inspect(command) => return command.run(),
        Command::Doctor { json } => {
            let diagnosis = vlft::doctor();
            report(&diagnosis, json)?;
            ensure!(diagnosis.faults.is_empty(), "some kernels give wrong results on this machine; see the list above");
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "vlft", &mut script);
            print(String::from_utf8(script)?.trim_end())?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Installs the signal handlers, and trains. Before this a signal just ends the process, as there is nothing to save.
fn train(trainer: Trainer) -> Result<ExitCode> {
    let stopped_status = stop_on_signals(&trainer.stop_flag())?;
    let outcome = trainer.run()?;
    print(&outcome)?;
    Ok(if matches!(outcome, Outcome::Finished { .. }) { ExitCode::SUCCESS } else { stopped_status() })
}

fn sweep(sweep: Sweep, json: bool) -> Result<ExitCode> {
    for signal in cli::stop_signals() {
        signal_hook::flag::register_conditional_default(signal, sweep.is_between_runs())?;
    }
    let stopped_status = stop_on_signals(&sweep.stop_flag())?;
    let ranking = sweep.run()?;
    report(&ranking, json)?;
    if ranking.is_complete() { ranking.ensure_success().map(|()| ExitCode::SUCCESS) } else { Ok(stopped_status()) }
}

/// Makes the stop signals set `flag`. Returns what gives the exit status after a stop.
fn stop_on_signals(flag: &Arc<AtomicBool>) -> Result<impl Fn() -> ExitCode + use<>> {
    let status = Arc::new(AtomicUsize::new(1));
    for signal in cli::stop_signals() {
        signal_hook::flag::register_usize(signal, status.clone(), 128 + signal as usize)?;
        signal_hook::flag::register(signal, flag.clone())?;
    }
    Ok(move || ExitCode::from(status.load(Ordering::SeqCst) as u8))
}

fn report(result: &(impl Display + Serialize), json: bool) -> Result<()> {
    if !json {
        return print(result);
    }
    // serde_json leaves DEL and the C1 control characters unescaped, and a terminal would act on them.
    let escaped = |c: char| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    print(String::from_iter(serde_json::to_string(result)?.chars().map(escaped)))
}

/// A closed pipe, as after `| head`, is not an error.
fn print(text: impl Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{}", for_terminal(&text.to_string(), &['\n', '\t'])) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
