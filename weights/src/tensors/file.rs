//! Safetensors files of plain floats, such as adapters and optimizer state, and a writer for files of any size.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, json};

use super::{LENGTH_BYTES, SafetensorsFile};
use crate::files;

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
        let file = SafetensorsFile::open(path)?;
        let array = |name: &str| anyhow::Ok(Array { shape: file.shape(name).to_vec(), values: file.values(name)? });
        file.tensors.keys().map(|name| Ok((name.clone(), array(name)?))).collect::<Result<_>>().map(Self)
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

/// A tensor's entry in a header.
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
    /// Each tensor's bytes in the file.
    ranges: BTreeMap<String, Range<usize>>,
}

impl TensorWriter {
    pub(crate) fn create(
        path: &Path,
        mut tensors: Vec<Declaration>,
        metadata: &BTreeMap<String, String>,
    ) -> Result<Self> {
        // With the widest types first, every tensor is aligned.
        tensors.sort_by(|a, b| b.dtype.bitsize().cmp(&a.dtype.bitsize()).then_with(|| a.name.cmp(&b.name)));
        let mut header = Map::new();
        let mut ranges = BTreeMap::new();
        let mut end = 0;
        header.insert("__metadata__".to_owned(), json!(metadata));
        for tensor in tensors {
            let start = end;
            let name = &tensor.name;
            end += tensor.bytes();
            let entry = json!({"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]});
            ensure!(header.insert(name.clone(), entry).is_none(), "two tensors would be written as {name}");
            ranges.insert(tensor.name, start..end);
        }
        let mut text = serde_json::to_vec(&header)?;
        text.resize(text.len().next_multiple_of(LENGTH_BYTES), b' ');
        let head = [&(text.len() as u64).to_le_bytes(), &text[..]].concat();
        ranges.values_mut().for_each(|range| *range = head.len() + range.start..head.len() + range.end);
        let file = File::create(path).and_then(|file| file.write_all_at(&head, 0).map(|()| file));
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path: path.to_owned(), file, ranges })
    }

    /// `offset` counts bytes from the tensor's start.
    pub(crate) fn write(&self, name: &str, offset: usize, bytes: &[u8]) -> Result<()> {
        let range = &self.ranges[name];
        assert!(offset + bytes.len() <= range.len(), "{name} is written past its end");
        let written = self.file.write_all_at(bytes, (range.start + offset) as u64);
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Returns once the bytes are on the disk.
    pub(crate) fn finish(self) -> Result<()> {
        self.file.sync_all().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
