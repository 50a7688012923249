//! The commands that run a model in llama.cpp, as nearly as it can be run as it was trained.

use std::path::Path;

use serde_json::Value;
use vlft_weights::export::{ImageSize, ModelLayout};

use super::serving;
use crate::inputs::metadata::AdapterMetadata;
use crate::shell::{argument, command};

const MODEL: &str = "model.gguf";
const TOWER: &str = "mmproj.gguf";

/// For the `model` folder, whose config.json is `config`, with a GGUF `adapter` if it is not merged. `None` if vlft does
/// not know the family in llama.cpp.
pub(crate) fn route(
    model: &Path,
    adapter: Option<&Path>,
    config: &Value,
    recorded: &AdapterMetadata,
) -> Option<String> {
    let layout = Some(ModelLayout::of(config)).filter(|layout| layout.gguf_architecture.is_some())?;
    let model = argument(model);
    let convert = ["python", "convert_hf_to_gguf.py", &model];
    let mut commands = vec![
        command(convert.iter().chain(&["--outfile", MODEL])),
        command(convert.iter().chain(&["--mmproj", "--outfile", TOWER])),
    ];
    let mut server = Vec::from(["llama-server", "-m", MODEL, "--mmproj", TOWER, "--temp", "0"].map(String::from));
    server.extend(adapter.into_iter().flat_map(|adapter| ["--lora".into(), argument(adapter)]));
    let vision = |key: &str| config["vision_config"][key].as_u64();
    match recorded.image_size() {
        Some(ImageSize::LongestEdge(side)) => {
            // llama.cpp shows a page of one tile twice, as the tile and as the whole. With 0, it cuts no tiles.
            let side = if Some(side.into()) <= vision("image_size") { 0 } else { side };
            commands.push(command([
                "gguf-set-metadata",
                "--force",
                TOWER,
                "clip.vision.preproc_image_size",
                &side.to_string(),
            ]));
        }
        Some(ImageSize::MaxPixels(area)) => {
            let token_side = vision("patch_size")?.saturating_mul(vision("spatial_merge_size")?).max(1);
            server
                .extend(["--image-max-tokens".into(), (u64::from(area) / token_side / token_side).max(1).to_string()]);
        }
        Some(ImageSize::SoftTokens(tokens) | ImageSize::MostTokens(tokens)) => {
            server.extend(["--image-max-tokens".into(), tokens.to_string()])
        }
        None => {}
    }
    commands.push(command(server));
    let difference = serving::difference(recorded).map(|difference| format!("\n{difference}")).unwrap_or_default();
    Some(format!(
        "llama.cpp {}, so some of its answers differ from those that were scored. To run it there:\n  {}{difference}",
        layout.llama_cpp_images,
        commands.join("\n  ")
    ))
}
