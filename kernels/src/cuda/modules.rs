//! The compiled kernels: which image of each `.cu` file a GPU loads, and the tile sizes that the kernels declare.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cudarc::driver::sys::CUfunction_attribute as Attribute;
use cudarc::driver::{CudaFunction, CudaModule, CudaStream, DevicePtr};
use cudarc::nvrtc::Ptx;

use super::launch::{THREADS, Tiling};
use super::{Error, Gpu, Result, View, lock};

// `TOOLKIT_MAJOR`, `CAPABILITIES` in rising order, and `MODULES`.
include!(concat!(env!("OUT_DIR"), "/modules.rs"));

/// One `.cu` file.
struct Module {
    name: &'static str,
    kernels: &'static [&'static str],
    /// One for each of `CAPABILITIES`.
    images: &'static [Image],
}

struct Image {
    capability: u32,
    cubin: &'static [u8],
    ptx: &'static str,
}

/// The modules and kernels that one GPU has loaded. Each is loaded on first use, so that if the driver rejects
/// one module, the others still work.
pub(super) struct Loaded {
    stream: Arc<CudaStream>,
    capability: u32,
    /// The files that replace embedded modules, by the module's name.
    replacements: HashMap<&'static str, PathBuf>,
    /// Each module, and a description of what was loaded for it.
    modules: HashMap<&'static str, (Arc<CudaModule>, String)>,
    /// Each with the most shared memory that it may be launched with.
    functions: HashMap<String, (CudaFunction, usize)>,
    tilings: HashMap<String, Tiling>,
}

impl Loaded {
    /// A file in `folder` such as `matmul.cubin` or `matmul.ptx` takes the place of that module.
    pub(super) fn new(stream: Arc<CudaStream>, capability: u32, folder: Option<&Path>) -> Result<Self> {
        let replacement = |module: &Module| {
            let mut paths =
                ["cubin", "ptx"].into_iter().filter_map(|kind| Some(folder?.join(module.name).with_extension(kind)));
            Some((module.name, paths.find(|path| path.is_file())?))
        };
        let replacements: HashMap<_, _> = MODULES.iter().filter_map(replacement).collect();
        if let Some(folder) = folder.filter(|_| replacements.is_empty()) {
            let folder = folder.display();
            return Err(Error::Message(format!(
                "{folder} holds no compiled kernels, such as matmul.cubin or matmul.ptx"
            )));
        }
        let (modules, functions, tilings) = Default::default();
        Ok(Self { stream, capability, replacements, modules, functions, tilings })
    }

    pub(super) fn function(&mut self, kernel: &str, shared_bytes: usize) -> Result<CudaFunction> {
        if let Some((function, _)) = self.functions.get(kernel).filter(|(_, allowed)| shared_bytes <= *allowed) {
            return Ok(function.clone());
        }
        let function = self.module_of(kernel)?.load_function(kernel)?;
        if shared_bytes > 0 {
            function.set_attribute(Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as i32)?;
            function.set_attribute(Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
        }
        self.functions.insert(kernel.into(), (function.clone(), shared_bytes));
        Ok(function)
    }

    /// The address and size of the kernel's `Tiling` on the device.
    fn tiling_constant(&mut self, kernel: &str) -> Result<View<'static, u32>> {
        let module = self.module_of(kernel)?;
        let constant = module.get_global(&format!("{kernel}_tiling"), &self.stream)?;
        Ok(View::new(constant.device_ptr(&self.stream).0, constant.len() / size_of::<u32>()))
    }

    fn module_of(&mut self, kernel: &str) -> Result<Arc<CudaModule>> {
        let module = MODULES.iter().find(|module| module.kernels.contains(&kernel)).expect("every kernel has a module");
        if let Some((loaded, _)) = self.modules.get(module.name) {
            return Ok(loaded.clone());
        }
        let (loaded, origin) = match self.replacements.get(module.name) {
            Some(path) => (self.load_file(path)?, path.display().to_string()),
            None => self.load_embedded(module)?,
        };
        self.modules.insert(module.name, (loaded.clone(), origin));
        Ok(loaded)
    }

    fn load_file(&self, path: &Path) -> Result<Arc<CudaModule>> {
        let failure = |cause: String| Error::Message(format!("cannot load {}: {cause}", path.display()));
        let mut image = std::fs::read(path).map_err(|error| failure(error.to_string()))?;
        // The driver takes PTX as a C string, and reads a cubin's length from its header.
        image.push(0);
        let loaded = self.stream.context().load_module(Ptx::from_binary(image));
        loaded.map_err(|error| failure(format!("{:?}; compile it for sm_{}", error.0, self.capability)))
    }

    /// A cubin also runs on later GPUs of the same major version. For any other GPU, the driver compiles the PTX.
    fn load_embedded(&self, module: &Module) -> Result<(Arc<CudaModule>, String)> {
        let context = self.stream.context();
        let image = module.images.iter().rfind(|image| image.capability <= self.capability);
        let image = image.expect("an older GPU is refused before it is opened");
        let mut origin = format!("PTX for sm_{}", image.capability);
        if image.capability / 10 == self.capability / 10 {
            match context.load_module(Ptx::from_binary(image.cubin.to_vec())).map_err(Error::from) {
                Ok(loaded) => return Ok((loaded, format!("cubin for sm_{}", image.capability))),
                Err(Error::Status(status)) => origin += &format!(", as the cubin was refused ({status})"),
                Err(other) => return Err(other),
            }
        }
        let loaded = context.load_module(Ptx::from_src(image.ptx));
        loaded.map(|loaded| (loaded, origin)).map_err(|error| match Error::from(error) {
            Error::Status(status) if status.contains("PTX") || status.contains("JIT") => Error::Message(format!(
                "the driver cannot compile {}.cu's PTX for sm_{} ({status}); update the driver",
                module.name, self.capability
            )),
            other => other,
        })
    }
}

impl Gpu {
    /// For each `.cu` file whose kernels have run, what the driver loaded: a cubin, PTX or a file.
    pub fn module_origins(&self) -> BTreeMap<&'static str, String> {
        let Some(device) = &self.device else { return BTreeMap::new() };
        lock(&device.loaded).modules.iter().map(|(&name, (_, origin))| (name, origin.clone())).collect()
    }

    /// Reads a kernel's `Tiling` from its module. The first call for each kernel waits for the device.
    pub(super) fn tiling(&self, kernel: &str) -> Result<Tiling> {
        let Some(device) = &self.device else {
            // A dry run has no modules. Its costs depend only on the matmul's tile.
            return Ok(Tiling { threads: THREADS, rows: 128, cols: 128, depth: 8, band: 1, shared_bytes: 0 });
        };
        if let Some(tiling) = lock(&device.loaded).tilings.get(kernel) {
            return Ok(*tiling);
        }
        let constant = device.call(&format!("loading {kernel}"), || lock(&device.loaded).tiling_constant(kernel))?;
        let fields: Vec<_> = self.download(constant)?.into_iter().map(|field| field as usize).collect();
        let [threads @ 1..=1024, rows @ (1..), cols @ (1..), depth @ (1..), band @ (1..), shared_bytes] = fields[..]
        else {
            return Err(Error::Message(format!("{kernel}_tiling is {fields:?}, which is no valid Tiling")));
        };
        let tiling = Tiling { threads, rows, cols, depth, band, shared_bytes };
        lock(&device.loaded).tilings.insert(kernel.into(), tiling);
        Ok(tiling)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The interpreter runs only PTX, so nothing else looks at the cubins.
    #[test]
    fn every_module_has_a_cubin_and_ptx_of_each_kernel_for_each_gpu() {
        const EM_CUDA: [u8; 2] = 190u16.to_le_bytes();
        for Module { name, kernels, images } in MODULES {
            assert!(!kernels.is_empty() && images.iter().map(|image| &image.capability).eq(CAPABILITIES), "{name}");
            for Image { capability, cubin, ptx } in *images {
                assert!(cubin.starts_with(b"\x7fELF") && cubin[18..20] == EM_CUDA, "{name}");
                assert!(ptx.contains(&format!(".target sm_{capability}\n")), "{name}");
                let symbols = String::from_utf8_lossy(cubin);
                assert!(kernels.iter().all(|kernel| symbols.contains(&format!(".text.{kernel}\0"))), "{name}");
            }
        }
    }
}
