//! With the feature `cuda`, compiles each `.cu` file to PTX and to a cubin for each GPU, and lists them for `include!`.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use rayon::prelude::*;

const SOURCES: &str = "src/cuda/device";
/// A100 and RTX 30, RTX 40, H100, RTX 50, GB10. The first is the oldest with bf16 tensor cores and `cp.async`.
const CAPABILITIES: [u32; 5] = [80, 89, 90, 120, 121];

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_some()
        && let Err(message) = compile_all()
    {
        eprintln!("{message}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn compile_all() -> Result<(), String> {
    println!("cargo::rerun-if-changed={SOURCES}");
    let nvcc = Nvcc::find()?;
    let capabilities = capabilities(&nvcc)?;
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let files = fs::read_dir(SOURCES).map_err(|error| format!("cannot list {SOURCES}: {error}"))?;
    let mut sources: Vec<_> = files.flatten().map(|file| file.path()).collect();
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "cu"));
    sources.sort();

    let modules = sources.par_iter().map(|source| module(&nvcc, source, &capabilities, &out));
    let modules = modules.collect::<Result<String, _>>()?;
    let table = format!(
        "pub(super) const TOOLKIT_MAJOR: i32 = {};\n\
         pub(super) const CAPABILITIES: &[u32] = &{capabilities:?};\n\
         static MODULES: &[Module] = &[{modules}];\n",
        nvcc.major_version
    );
    fs::write(out.join("modules.rs"), table).map_err(|error| format!("cannot list the kernels: {error}"))
}

/// Compiles one file for every GPU, and returns its `Module` as Rust source.
fn module(nvcc: &Nvcc, source: &Path, capabilities: &[u32], out: &Path) -> Result<String, String> {
    let name = source.file_stem().expect("a listed file has a name").to_string_lossy();
    let output = |capability: u32, extension: &str| out.join(format!("{name}.sm_{capability}.{extension}"));
    let images = capabilities.par_iter().map(|&capability| {
        let ptx = output(capability, "ptx");
        let cubin = output(capability, "cubin");
        nvcc.compile("-ptx", capability, source, &ptx)?;
        nvcc.compile("-cubin", capability, &ptx, &cubin)?;
        Ok(format!(
            "Image {{ capability: {capability}, cubin: include_bytes!({cubin:?}), ptx: include_str!({ptx:?}) }},"
        ))
    });
    let images = images.collect::<Result<String, String>>()?;
    let ptx =
        fs::read_to_string(output(capabilities[0], "ptx")).map_err(|error| format!("no PTX of {name}: {error}"))?;
    let kernels: Vec<_> = ptx.split(".entry ").skip(1).filter_map(|entry| entry.split('(').next()).collect();
    Ok(format!("Module {{ name: {name:?}, kernels: &{kernels:?}, images: &[{images}] }},\n"))
}

struct Nvcc {
    program: PathBuf,
    major_version: u32,
    host_compiler: Option<String>,
}

impl Nvcc {
    fn find() -> Result<Self, String> {
        let toolkits = [setting("CUDA_HOME"), setting("CUDA_PATH"), Some("/usr/local/cuda".into())];
        let in_toolkits = toolkits.into_iter().flatten().map(|toolkit| Path::new(&toolkit).join("bin/nvcc"));
        let mut places = setting("NVCC").into_iter().chain(["nvcc".into()]).map(PathBuf::from).chain(in_toolkits);
        let found = places.find_map(|program| {
            let banner = output_of(Command::new(&program).arg("--version")).ok()?;
            let major_version = banner.split_once("release ")?.1.split('.').next()?.parse().ok()?;
            Some(Self { program, major_version, host_compiler: setting("NVCC_CCBIN") })
        });
        found.ok_or_else(|| {
            "The feature `cuda` needs nvcc. Install the CUDA toolkit (13.0 or later for a GB10) and put its bin \
             folder, usually /usr/local/cuda/bin, on PATH."
                .into()
        })
    }

    fn compile(&self, phase: &str, capability: u32, input: &Path, output: &Path) -> Result<(), String> {
        let mut command = Command::new(&self.program);
        command.args([phase, "-std=c++17", &format!("-arch=sm_{capability}")]).arg(input).arg("-o").arg(output);
        command.args(self.host_compiler.iter().flat_map(|compiler| ["-ccbin", compiler]));
        let failure = |error| format!("nvcc cannot compile {} for sm_{capability}:\n{error}", input.display());
        output_of(&mut command).map(drop).map_err(failure)
    }
}

/// The GPUs to compile for: those in `CUDA_COMPUTE_CAP`, as "12.1", "121" or "sm_121a", or else all that nvcc knows.
fn capabilities(nvcc: &Nvcc) -> Result<Vec<u32>, String> {
    let number = |text: &str| text.chars().filter(char::is_ascii_digit).collect::<String>().parse::<u32>().ok();
    let mut capabilities = match setting("CUDA_COMPUTE_CAP") {
        Some(list) => {
            let parsed = list.split(',').map(|text| number(text).filter(|&number| number >= CAPABILITIES[0]));
            parsed.collect::<Option<Vec<_>>>().ok_or_else(|| {
                format!(
                    "CUDA_COMPUTE_CAP is {list}, but must list compute capabilities of 80 or more, such as 121 for a \
                     GB10 or 90,121 for an H100 too. Unset it to build for all."
                )
            })?
        }
        None => {
            let known = output_of(Command::new(&nvcc.program).arg("--list-gpu-code"))?;
            known.lines().filter_map(number).filter(|number| CAPABILITIES.contains(number)).collect()
        }
    };
    capabilities.sort();
    capabilities.dedup();
    if capabilities.is_empty() { Err("This nvcc is too old: install CUDA 13.".into()) } else { Ok(capabilities) }
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn output_of(command: &mut Command) -> Result<String, String> {
    let output = command.output().map_err(|error| error.to_string())?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stdout) + &text(&output.stderr)) }
}
