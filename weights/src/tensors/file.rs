//! Safetensors files of plain floats, such as adapters and optimizer state, and a writer for files of any size.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};
use serde_json::{Map, json};

use crate::files;

/// The header's length comes first, in this many bytes.
const LENGTH_BYTES: usize = size_of::<u64>();

#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// A small file, read and written whole as `f32`.
#[derive(Debug, Default, PartialEq)]
pub struct TensorFile(pub BTreeMap<String, Array>);

impl TensorFile {
    pub fn read(path: &Path) -> Result<Self> {
        let file = TensorReader::open(path)?;
        let arrays = file.names().into_iter().map(|name| {
            let array = Array { shape: file.shape(&name).to_vec(), values: file.values(&name)? };
            Ok((name, array))
        });
        arrays.collect::<Result<_>>().map(Self)
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let views = self.0.iter().map(|(name, array)| {
            Ok((name, TensorView::new(Dtype::F32, array.shape.clone(), bytemuck::cast_slice(&array.values))?))
        });
        // One key only: the order of several would differ from run to run.
        let metadata = [("format".to_owned(), "pt".to_owned())].into();
        files::write(path, &safetensors::serialize(views.collect::<Result<Vec<_>>>()?, Some(metadata))?)
    }
}

/// A file whose tensors are read when they are asked for. Asking for a name that it lacks is a bug, and panics.
pub(crate) struct TensorReader {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: usize,
}

impl TensorReader {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (header, data_start) = read_header(&mut file)
            .with_context(|| format!("{} is cut short, or is not a safetensors file", path.display()))?;
        Ok(Self { path: path.to_owned(), file, header, data_start })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// In alphabetical order.
    pub(crate) fn names(&self) -> Vec<String> {
        let mut names = self.header.offset_keys();
        names.sort();
        names
    }

    /// The header's free-form strings.
    pub(crate) fn notes(&self) -> BTreeMap<String, String> {
        self.header.metadata().clone().into_iter().flatten().collect()
    }

    pub(crate) fn shape(&self, name: &str) -> &[usize] {
        &self.header.info(name).expect("the name is the file's").shape
    }

    pub(crate) fn dtype(&self, name: &str) -> Dtype {
        self.header.info(name).expect("the name is the file's").dtype
    }

    pub(crate) fn values(&self, name: &str) -> Result<Vec<f32>> {
        self.some_values(name, 0..self.shape(name).iter().product())
    }

    pub(crate) fn some_values(&self, name: &str, values: Range<usize>) -> Result<Vec<f32>> {
        fn widen<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0.iter().copied().map(value).collect()
        }

        let info = self.header.info(name).expect("the name is the file's");
        let path = self.path.display();
        let size = info.dtype.bitsize() / 8;
        let mut bytes = vec![0; values.len() * size];
        let start = info.data_offsets.0 + values.start * size;
        let read = self.file.read_exact_at(&mut bytes, (self.data_start + start) as u64);
        read.with_context(|| format!("cannot read {name} from {path}"))?;
        Ok(match info.dtype {
            Dtype::F32 => widen(&bytes, f32::from_le_bytes),
            Dtype::BF16 => widen(&bytes, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Dtype::F16 => widen(&bytes, |bytes| f16::from_le_bytes(bytes).to_f32()),
            // A LoRA's `.alpha` has whatever type its trainer's number had.
            Dtype::F64 => widen(&bytes, |bytes| f64::from_le_bytes(bytes) as f32),
            Dtype::I64 if info.shape.is_empty() => widen(&bytes, |bytes| i64::from_le_bytes(bytes) as f32),
            Dtype::I32 if info.shape.is_empty() => widen(&bytes, |bytes| i32::from_le_bytes(bytes) as f32),
            other => bail!("{path}: {name} has the type {other:?}; save it as f32, bf16 or f16"),
        })
    }
}

/// The header, and where the data starts.
fn read_header(file: &mut File) -> Result<(Metadata, usize)> {
    /// The format's own limit.
    const LARGEST_HEADER: u64 = 100_000_000;
    let mut length = [0; LENGTH_BYTES];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    ensure!(length <= LARGEST_HEADER, "it does not start with a header");
    let mut text = vec![0; length as usize];
    file.read_exact(&mut text)?;
    let (header, start): (Metadata, _) = (serde_json::from_slice(&text)?, LENGTH_BYTES + text.len());
    let found = file.metadata()?.len();
    let expected = (start as u64).saturating_add(header.data_len() as u64);
    ensure!(found == expected, "it has {found} bytes, and its header says {expected}");
    Ok((header, start))
}

/// A tensor, without its values.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Declaration {
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
}

impl Declaration {
    pub(crate) fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// A file whose header is written first, and whose tensors are then filled in, in any order and from any thread.
pub(crate) struct TensorWriter {
    path: PathBuf,
    file: File,
    places: BTreeMap<String, Range<usize>>,
}

impl TensorWriter {
    pub(crate) fn create(path: &Path, mut tensors: Vec<Declaration>, notes: &BTreeMap<String, String>) -> Result<Self> {
        // With the widest types first, every tensor is aligned.
        tensors.sort_by(|a, b| b.dtype.bitsize().cmp(&a.dtype.bitsize()).then_with(|| a.name.cmp(&b.name)));
        let mut header = Map::new();
        let mut places = BTreeMap::new();
        let mut end = 0;
        header.insert("__metadata__".to_owned(), json!(notes));
        for tensor in tensors {
            let start = end;
            let name = &tensor.name;
            end += tensor.bytes();
            let entry = json!({"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]});
            ensure!(header.insert(name.clone(), entry).is_none(), "two tensors would be written as {name}");
            places.insert(tensor.name, start..end);
        }
        let mut text = serde_json::to_vec(&header)?;
        text.resize(text.len().next_multiple_of(LENGTH_BYTES), b' ');
        let head = [&(text.len() as u64).to_le_bytes(), &text[..]].concat();
        places.values_mut().for_each(|place| *place = head.len() + place.start..head.len() + place.end);
        let file = File::create(path).and_then(|file| file.write_all_at(&head, 0).map(|()| file));
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path: path.to_owned(), file, places })
    }

    /// `offset` counts bytes from the tensor's start.
    pub(crate) fn write(&self, name: &str, offset: usize, bytes: &[u8]) -> Result<()> {
        let place = &self.places[name];
        assert!(offset + bytes.len() <= place.len(), "{name} is written past its end");
        let written = self.file.write_all_at(bytes, (place.start + offset) as u64);
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Returns once the bytes are on the disk.
    pub(crate) fn finish(self) -> Result<()> {
        self.file.sync_all().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
