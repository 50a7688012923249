use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;
use vlft_data::image::RgbImage;
use vlft_data::{
    Dataset, Faults, ImageProcessor, Piece, Processor, ReadOptions, SizeLimit, Split, TemplateSettings, Tile,
};

pub(crate) const MODEL: &str = "goldens/models/qwen3-vl";
static PROCESSOR: LazyLock<Processor> = LazyLock::new(|| processor(&shared(MODEL)).unwrap());

/// A path under the repository's tests/.
pub(crate) fn shared(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests").join(path)
}

/// Gives each image one token.
struct OneToken;

impl ImageProcessor for OneToken {
    fn size_limit(&self) -> SizeLimit {
        SizeLimit { key: "tokens", unit: "tokens", default: 1, least: 1 }
    }

    fn smaller(&self, _: u32) -> Option<u32> {
        None
    }

    fn layout(&self, _: [u32; 2], _: u32) -> Result<Vec<Piece>> {
        Ok(vec![Piece::Tile([1, 1])])
    }

    fn resize(&self, image: &RgbImage, _: u32) -> Result<RgbImage> {
        Ok(image.clone())
    }

    fn tiles(&self, _: &RgbImage) -> Result<Vec<Tile>> {
        Ok(vec![Tile { grid: [1, 1], patches: Vec::new() }])
    }
}

pub(crate) fn processor(model: &Path) -> Result<Processor> {
    let config: Value = vlft_weights::files::read_json(&model.join("config.json"))?;
    let [image_token, vocabulary] =
        [&config["image_token_id"], &config["text_config"]["vocab_size"]].map(|number| number.as_u64().unwrap());
    Processor::read(
        model,
        Default::default(),
        Box::new(OneToken),
        image_token as u32,
        vocabulary as usize,
        &TemplateSettings::default(),
    )
}

pub(crate) fn question(prompt: &str, images: &[PathBuf]) -> Result<Dataset> {
    question_for(&PROCESSOR, prompt, images)
}

pub(crate) fn question_for(processor: &Processor, prompt: &str, images: &[PathBuf]) -> Result<Dataset> {
    let request = vlft_data::Request { prompt: Some(prompt.into()), system: None };
    Ok(Dataset::from_iter([vlft_data::Document::of_images("the question", images, &request, processor)?
        .example
        .into()]))
}

/// A folder with 0.png, 1.png and 2.png, and how its data files are read.
pub(crate) struct DataFolder {
    folder: TempDir,
    pub(crate) options: ReadOptions,
}

impl DataFolder {
    pub(crate) fn new() -> Self {
        let options = ReadOptions { prompt: Some("Read.".into()), ..ReadOptions::default() };
        let data = Self { folder: tempfile::tempdir().unwrap(), options };
        for name in ["0.png", "1.png", "2.png"] {
            data.write(name, fs::read(shared("fixtures/tables").join(name)).unwrap());
        }
        data
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Copies one of the folder's three images.
    pub(crate) fn copy(&self, image: &str, to: &str) {
        self.write(to, fs::read(self.path(image)).unwrap());
    }

    /// The digest of a JSONL file of these images and answers.
    pub(crate) fn twin(&self, examples: &[(&str, &str)]) -> String {
        let records = examples.iter().map(|(image, text)| json!({"image_path": self.path(image), "text": text}));
        let path = self.write("twin/twin.jsonl", lines(records));
        let options = ReadOptions { prompt: self.options.prompt.clone(), ..ReadOptions::default() };
        let (dataset, faults) = Dataset::read(&path, Split::Train, &options, &PROCESSOR).unwrap();
        assert_eq!((dataset.len(), faults.count()), (examples.len(), 0));
        fs::remove_file(path).unwrap();
        dataset.digest()
    }

    pub(crate) fn try_read(&self, path: &Path, split: Split) -> Result<(Dataset, Faults)> {
        Dataset::read(path, split, &self.options, &PROCESSOR)
    }

    #[track_caller]
    pub(crate) fn read(&self, path: &Path, split: Split) -> Dataset {
        let (dataset, faults) = self.try_read(path, split).unwrap();
        assert_eq!(faults.lines(), [""; 0], "{}", path.display());
        dataset
    }

    /// Writes a data file, and returns the digest of its tokens, labels and images.
    #[track_caller]
    pub(crate) fn digest(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        self.read(&self.write(name, bytes), Split::Train).digest()
    }

    /// The record's sequence, with what is supervised in ⟦⟧ and each image as ▣.
    #[track_caller]
    pub(crate) fn shown(&self, record: impl ToString) -> String {
        self.first_shown(&self.write("one.jsonl", record.to_string()))
    }

    #[track_caller]
    pub(crate) fn first_shown(&self, path: &Path) -> String {
        let dataset = self.read(path, Split::Train);
        let runs = PROCESSOR.describe(&PROCESSOR.sequences(&dataset.examples[0]).unwrap()[0]).unwrap().into_iter();
        let text: String =
            runs.map(|(text, is_supervised)| if is_supervised { format!("⟦{text}⟧") } else { text }).collect();
        let shorter =
            [("<|vision_start|><|image_pad|>×1<|vision_end|>", "▣"), ("<|im_start|>", ""), ("<|im_end|>", "")];
        shorter.iter().fold(text, |text, (long, short)| text.replace(long, short))
    }

    /// The last answer of each example.
    #[track_caller]
    pub(crate) fn answers(&self, path: &Path) -> Vec<String> {
        let examples = self.read(path, Split::Train).examples;
        examples.iter().map(|example| PROCESSOR.text(&PROCESSOR.question(example).unwrap().answer).unwrap()).collect()
    }

    /// The bad records, or what is wrong with the whole file.
    pub(crate) fn faults(&self, path: &Path) -> String {
        match self.try_read(path, Split::Train) {
            Ok((_, faults)) => faults.lines().join("\n"),
            Err(error) => format!("{error:#}"),
        }
    }

    #[track_caller]
    pub(crate) fn refuses(&self, name: &str, bytes: impl AsRef<[u8]>, phrases: &[&str]) {
        assert_mentions(&self.faults(&self.write(name, bytes)), phrases);
    }
}

pub(crate) fn chat(question: impl Into<Value>, answer: impl Into<Value>) -> Value {
    json!([{"role": "user", "content": question.into()}, {"role": "assistant", "content": answer.into()}])
}

pub(crate) fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

pub(crate) fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[track_caller]
pub(crate) fn assert_mentions(message: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(message.contains(phrase), "{phrase:?} is not in: {message}");
    }
}
