//! Decoding and resizing.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use image::codecs::jpeg::JpegEncoder;
use image::{ImageEncoder, Rgb, RgbImage, Rgba, RgbaImage};
use vlft_data::ImageFile;
use vlft_data::image::PixelSettings;

use crate::harness::{assert_mentions, shared};

fn golden(name: &str) -> RgbImage {
    image::open(shared("goldens/resize").join(name)).unwrap().into_rgb8()
}

#[test]
fn resizing_is_within_one_level_of_torchvision() {
    for (filter, resample) in [("bicubic", 3), ("lanczos", 1)] {
        let settings = serde_json::json!({"resample": resample, "image_mean": [0, 0, 0], "image_std": [1, 1, 1]});
        let settings: PixelSettings = serde_json::from_value(settings).unwrap();
        for [width, height] in [[40, 28], [128, 75]] {
            let ours = settings.resize(&golden("source.png"), [width, height]).unwrap();
            let theirs = golden(&format!("{filter}-{width}x{height}.png"));
            let errors: Vec<_> =
                ours.iter().zip(theirs.iter()).map(|(a, b)| a.abs_diff(*b)).filter(|&e| e > 0).collect();
            assert!(errors.iter().all(|&error| error == 1) && errors.len() * 100 <= ours.len(), "{filter}: {errors:?}");
        }
    }
}

fn saved(folder: &Path, bytes: &[u8]) -> PathBuf {
    let path = folder.join("picture.without-a-telling-name");
    fs::write(&path, bytes).unwrap();
    path
}

/// 32 x 16, dark on the left, with EXIF orientation 6: to be turned clockwise.
fn sideways_jpeg() -> Vec<u8> {
    let image = RgbImage::from_fn(32, 16, |x, _| Rgb([if x < 16 { 0 } else { 255 }; 3]));
    let mut bytes = Vec::new();
    let mut encoder = JpegEncoder::new(&mut bytes);
    encoder.set_exif_metadata(b"MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0".into()).unwrap();
    encoder.encode_image(&image).unwrap();
    bytes
}

#[test]
fn a_photo_is_turned_upright() {
    let folder = tempfile::tempdir().unwrap();
    let file = ImageFile::pages(&saved(folder.path(), &sideways_jpeg())).unwrap().remove(0);
    let image = file.decode().unwrap();
    assert!(file.size == [16, 32] && image[(8, 4)][0] < 20 && image[(8, 28)][0] > 235);
}

#[test]
fn a_cut_or_changed_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let bytes = sideways_jpeg();
    let file = ImageFile::pages(&saved(folder.path(), &bytes)).unwrap().remove(0);
    let error = ImageFile::pages(&saved(folder.path(), &bytes[..bytes.len() - 6])).err().unwrap();
    assert!(format!("{error:#}").contains("cut short"));
    assert!(file.decode().unwrap_err().to_string().contains("has changed"));
}

#[test]
fn transparency_is_put_on_white() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.png");
    RgbaImage::from_fn(3, 1, |x, _| Rgba([10, 10, 10, [0, 128, 255][x as usize]])).save(&path).unwrap();
    let image = ImageFile::pages(&path).unwrap()[0].decode().unwrap();
    assert_eq!(Vec::from_iter(image.pixels().map(|pixel| pixel[0])), [255, 132, 10]);
}

fn fixture(name: &str) -> PathBuf {
    shared("fixtures/images").join(name)
}

fn twins() -> BTreeMap<String, Vec<String>> {
    vlft_weights::files::read_json(&fixture("twins.json")).unwrap()
}

fn refusal(bytes: &[u8]) -> String {
    let folder = tempfile::tempdir().unwrap();
    ImageFile::pages(&saved(folder.path(), bytes)).err().map_or_else(String::new, |error| format!("{error:#}"))
}

#[test]
fn every_kind_of_file_has_the_pages_that_pillow_or_pdfium_finds() {
    let mut wrong = Vec::new();
    for (name, twins) in twins() {
        // Lossy formats leave their decoders some freedom, and each renderer has its own fonts and smoothing.
        let allowed = match name.as_str() {
            "invoice.pdf" => 4.0,
            "png-by-content.jpg" => 0.0,
            "lossy.webp" | "photo.pdf" => 1.0,
            name if name.ends_with(".jpg") || name.ends_with(".heic") || name.contains("jpeg") => 1.0,
            _ => 0.0,
        };
        let pages = ImageFile::pages(&fixture("read").join(&name)).unwrap();
        assert!(pages.len() == twins.len() && pages.windows(2).all(|pair| pair[0].digest != pair[1].digest), "{name}");
        for (page, twin) in pages.iter().zip(twins) {
            let ours = page.decode().unwrap();
            let theirs = image::open(fixture(&twin)).unwrap().into_rgb8();
            assert_eq!([ours.dimensions(), page.size.into()], [theirs.dimensions(); 2], "{name}");
            let error: f64 = ours.iter().zip(theirs.iter()).map(|(a, b)| f64::from(a.abs_diff(*b))).sum();
            wrong.extend(
                Some(error / ours.len() as f64).filter(|&mean| mean > allowed).map(|mean| (name.clone(), mean)),
            );
        }
    }
    assert_eq!(wrong, []);
}

fn read(name: &str) -> Vec<u8> {
    fs::read(fixture("read").join(name)).unwrap()
}

/// `None` if the file is refused.
fn pixels(bytes: &[u8]) -> Option<Vec<RgbImage>> {
    let folder = tempfile::tempdir().unwrap();
    Some(ImageFile::pages(&saved(folder.path(), bytes)).ok()?.iter().map(|page| page.decode().unwrap()).collect())
}

#[test]
fn a_cut_file_of_any_kind_is_refused_unless_all_its_pixels_are_there() {
    // These end in their orientation. Without it they are whole files that lie on their side.
    for name in twins().into_keys().filter(|name| !name.ends_with("-late.png")) {
        let bytes = read(&name);
        let whole = pixels(&bytes).unwrap();
        for length in (1..20).map(|part| bytes.len() * part / 20) {
            assert!(pixels(&bytes[..length]).is_none_or(|cut| cut == whole), "{name}: {length}");
        }
    }
}

#[test]
fn an_odd_scan_has_exactly_the_pixels_of_its_twin() {
    for (case, page, twin) in [
        ("xmp-orientation", "page.png", "twin.png"),
        ("tiff-lzw-tiles", "page.tif", "twin.png"),
        ("tiff-planar-tiles", "page.tif", "twin.png"),
        ("tiff-old-jpeg", "page.tif", "twin.jpg"),
        ("jpeg-without-end", "page.jpg", "twin.jpg"),
        ("pdf-with-tail", "page.pdf", "twin.pdf"),
    ] {
        let [page, twin] = [page, twin].map(|name| fs::read(shared("cases").join(case).join(name)).unwrap());
        assert!(pixels(&page) == Some(pixels(&twin).unwrap()), "{case}: {}", refusal(&page));
    }
    for layout in ["in-strip", "without-strips", "without-samples", "header-apart", "tables-in-tags"] {
        assert!(pixels(&read(&format!("old-jpeg-{layout}.tif"))) == pixels(&read("restarts.jpg")), "{layout}");
    }
}

fn tails() -> [Vec<u8>; 5] {
    [Vec::new(), vec![0; 4096], vec![0xff; 64], vec![b' '; 64], b"<p>Thank you for your order.</p>\n".repeat(100)]
}

#[test]
fn a_file_needs_no_end_marker_and_may_have_a_tail() {
    let jpegs = ["cmyk.jpg", "grey.jpg", "progressive.jpg", "sideways.jpg", "restarts.jpg", "optimized.jpg"];
    let others = [("palette.png", 12), ("exif-late.png", 12), ("invoice.pdf", 0), ("lossy.webp", 0), ("zstd.tif", 0)];
    for (name, marker_bytes) in jpegs.map(|name| (name, 2)).into_iter().chain(others) {
        let bytes = read(name);
        let whole = pixels(&bytes);
        for tail in tails() {
            let file = [&bytes[..bytes.len() - marker_bytes], &tail].concat();
            assert!(pixels(&file) == whole, "{name} with {:?}: {}", tail.first(), refusal(&file));
        }
    }
}

#[test]
fn a_tail_does_not_stand_in_for_missing_pixels() {
    for name in ["grey.jpg", "progressive.jpg", "restarts.jpg", "optimized.jpg", "palette.png"] {
        let bytes = read(name);
        let whole = pixels(&bytes).unwrap();
        // A file may well end between two scans, or before a restart. Its very last bytes cannot be told from a tail.
        let is_tried = |length: &usize| length.is_multiple_of(29) || bytes[*length] == 0xff;
        for length in (0..bytes.len() - 20).filter(is_tried) {
            for tail in tails() {
                let file = [&bytes[..length], &tail].concat();
                assert!(pixels(&file).is_none_or(|cut| cut == whole), "{name}: {length} and {:?}", tail.first());
            }
        }
    }
    let revised = [&read("invoice.pdf"), &b"\n9 0 obj <</Type/Annot/Subtype/Squ"[..]].concat();
    assert_mentions(&refusal(&revised), &["cut short"]);
}

#[test]
fn what_is_not_read_is_named() {
    for (name, cause) in [
        ("locked.pdf", "password"),
        ("vast.tif", "20000 x 20000 it is over the limit of 250 million pixels"),
        ("vast.pdf", "250 million pixels"),
    ] {
        assert_mentions(&refusal(&fs::read(fixture("refused").join(name)).unwrap()), &["cannot decode", cause]);
    }
    for (name, cause) in [
        ("picture.avif", "it is AVIF"),
        ("picture.gif", "it is GIF"),
        ("picture.jp2", "it is JPEG 2000"),
        ("arithmetic.jpg", "arithmetic-coded"),
        ("full-chroma.heic", "4:4:4"),
        ("lzma.tif", "compressed with LZMA"),
        ("lab.tif", "its colours are CIELab"),
    ] {
        let refusal = refusal(&fs::read(fixture("refused").join(name)).unwrap());
        assert_mentions(&refusal, &[cause, "`mogrify "]);
        assert!(!refusal.contains("damaged"), "{refusal}");
    }
    for start in [&b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom"[..], b"\x1a\x45\xdf\xa3\x9f", b"RIFF\0\0\0\0AVI LIST"] {
        assert_mentions(&refusal(start), &["it is a video"]);
    }
    assert_mentions(&refusal(b""), &["empty"]);
}

#[test]
fn a_size_or_a_page_count_past_the_limit_is_refused() {
    let mut jpeg = sideways_jpeg();
    let frame = jpeg.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    jpeg[frame + 5..frame + 9].fill(0xf0);
    assert_mentions(&refusal(&jpeg), &["61680 x 61680", "250 million pixels"]);

    let mut tiff = std::io::Cursor::new(Vec::new());
    let mut encoder = tiff::encoder::TiffEncoder::new(&mut tiff).unwrap();
    (0..501).for_each(|_| encoder.write_image::<tiff::encoder::colortype::Gray8>(1, 1, &[0]).unwrap());
    assert_mentions(&refusal(tiff.get_ref()), &["500 pages"]);

    let pages = Vec::from_iter((3..504).map(|id| format!("{id} 0 obj <</Type/Page/Parent 2 0 R>> endobj\n")));
    let kids = Vec::from_iter((3..504).map(|id| format!("{id} 0 R")));
    assert_mentions(&refusal(&pdf(&kids.join(" "), pages.concat().as_bytes())), &["500 pages"]);
}

fn stream(number: usize, keys: &str, bytes: &[u8]) -> Vec<u8> {
    let head = format!("{number} 0 obj <<{keys}/Length {}>> stream\n", bytes.len());
    [head.as_bytes(), bytes, b"\nendstream endobj\n"].concat()
}

#[test]
fn a_small_pdf_that_unpacks_to_gigabytes_is_refused() {
    // A stream that ends on a flush can be repeated: 3 GiB of spaces, in blocks of 1 MiB.
    let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(&vec![b' '; 1 << 20]).and_then(|()| encoder.flush()).unwrap();
    let packed = [&[0x78, 0x9c][..], &encoder.get_ref().repeat(3 << 10), &[3, 0]].concat();
    let in_ascii85 = packed.chunks(4).flat_map(|chunk| {
        let word = u32::from_be_bytes(std::array::from_fn(|at| chunk.get(at).copied().unwrap_or(0)));
        (0..5).rev().map(move |place| b'!' + (word / 85u32.pow(place) % 85) as u8).take(chunk.len() + 1)
    });
    let content = stream(4, "/Filter[/ASCII85Decode/FlateDecode]", &Vec::from_iter(in_ascii85.chain(*b"~>")));
    let objects = [b"3 0 obj <</Type/Page/Parent 2 0 R/Contents 4 0 R>> endobj\n", &content[..]].concat();
    assert_mentions(&refusal(&pdf("3 0 R", &objects)), &["MiB of memory", "save its pages as images"]);
}

#[test]
fn a_small_pdf_that_draws_without_end_is_refused() {
    let resources = |number: usize| format!("/Resources<</XObject<</X {number} 0 R>>>>");
    let mut objects =
        format!("3 0 obj <</Type/Page/Parent 2 0 R{}/Contents 4 0 R>> endobj\n", resources(5)).into_bytes();
    objects.extend(stream(4, "", b"/X Do"));
    for number in 5..=14 {
        let content = if number < 14 { "/X Do ".repeat(10) } else { "0 0 1 1 re f".into() };
        let keys = format!("/Subtype/Form/BBox[0 0 9 9]{}", resources(number + 1));
        objects.extend(stream(number, &keys, content.as_bytes()));
    }
    assert_mentions(&refusal(&pdf("3 0 R", &objects)), &["more than the limit of", "save its pages as images"]);
}

#[test]
fn a_document_is_read_once_for_all_its_pages() {
    let folder = tempfile::tempdir().unwrap();
    let pages = Vec::from_iter((3..6).map(|id| format!("{id} 0 obj <</Type/Page/Parent 2 0 R>> endobj\n")));
    let path = saved(folder.path(), &pdf("3 0 R 4 0 R 5 0 R", pages.concat().as_bytes()));
    let pages = ImageFile::pages(&path).unwrap();
    // Other tests' documents may take this one's place between two pages.
    let bytes = fs::read(&path).unwrap();
    assert!((0..100).any(|_| {
        fs::write(&path, &bytes).unwrap();
        pages[0].decode().unwrap();
        fs::remove_file(&path).unwrap();
        pages[1..].iter().all(|page| page.decode().is_ok())
    }));
    assert!(pages[1].decode().is_err(), "it is closed after its last page");
}

/// A page with `content`, in which /F is `font`, and with `annotations`. Object 5 is an appearance that has `look`.
fn page_with(font: &str, content: &str, annotations: &str, look: &str) -> Vec<u8> {
    let resources = format!("/Resources<</Font<</F<</Type/Font{font}>>>>>>");
    let stream = |text: &str| format!("/Length {}>> stream\n{text}\nendstream endobj\n", text.len());
    let page = format!("3 0 obj <</Type/Page/Parent 2 0 R{resources}/Contents 4 0 R/Annots[{annotations}]>> endobj\n");
    let content = stream(content);
    let look = stream(look);
    pdf("3 0 R", format!("{page}4 0 obj <<{content}5 0 obj <</Subtype/Form/BBox[0 0 9 9]{resources}{look}").as_bytes())
}

const HELVETICA: &str = "/Subtype/Type1/BaseFont/Helvetica";

#[test]
fn a_pdf_whose_text_would_be_lost_is_refused() {
    let japanese = "/Subtype/Type0/BaseFont/HeiseiMin-W3/Encoding/UniJIS-UCS2-H/DescendantFonts[<</Subtype/CIDFontType0\
                    /BaseFont/HeiseiMin-W3/CIDSystemInfo<</Registry(Adobe)/Ordering(Japan1)/Supplement 2>>>>]";
    let russian = "/Subtype/TrueType/BaseFont/Arial/Encoding<</Differences[200/afii10026]>>";
    let shown = |font, text: &str| refusal(&page_with(font, &format!("BT /F 4 Tf 1 1 Td {text} Tj ET"), "", ""));
    for (font, text) in [(japanese, "<8acb6c42>"), (russian, "<c8>")] {
        assert_mentions(&shown(font, text), &["does not embed", "fonts embedded"]);
        assert_eq!(shown(font, &format!("3 Tr {text}")), "", "a scan's hidden text");
    }
    assert_eq!(shown(japanese, "<003100200041>"), "");
    assert_eq!(shown(&format!("{HELVETICA}/Encoding/WinAnsiEncoding"), "<4772f6df65a0200a80ad>"), "");
}

#[test]
fn a_pdf_whose_filled_field_would_be_blank_is_refused() {
    let with =
        |keys: &str, look| refusal(&page_with(HELVETICA, "", &format!("<</Rect[0 0 9 9]/Subtype{keys}>>"), look));
    for keys in ["/Widget/V(a)", "/Widget/Parent<</V(a)>>", "/Widget/V/Yes", "/Widget/V(a)/AP<</N 5 0 R>>", "/FreeText"]
    {
        assert_mentions(&with(keys, "/Tx BMC EMC"), &["would be drawn blank"]);
    }
    for keys in ["/Widget", "/Widget/V()", "/Widget/V/Off", "/Widget/V(a)/F 2", "/Widget/V(a)/AP<</N 5 0 R>>", "/Link"]
    {
        assert_eq!(with(keys, "BT /F 4 Tf (a) Tj ET"), "", "{keys}");
    }
}

#[test]
fn a_pdf_whose_box_or_mark_would_be_left_out_is_refused() {
    let case = fs::read(shared("cases/pdf-box-annotation/page.pdf")).unwrap();
    assert_mentions(&refusal(&case), &["a box", "no appearance", "`pdftoppm "]);
    let page = |keys: &str| page_with(HELVETICA, "", &format!("<</Rect[0 0 9 9]/Subtype{keys}>>"), "0 0 9 9 re f");
    let shapes = ["/Circle", "/Line/C[1 0 0]", "/Polygon/IC[1]/C[]", "/PolyLine", "/Square/IC[0]/Border[0 0 0]"];
    let marks = ["/Highlight", "/StrikeOut", "/Underline", "/Squiggly", "/Redact", "/Square/AP<</N<</On 5 0 R>>>>"];
    for keys in shapes.into_iter().chain(marks) {
        assert_mentions(&refusal(&page(keys)), &["would be drawn blank"]);
    }
    let has_level = |keys, level| pixels(&page(keys)).unwrap()[0][(12, 12)] == Rgb([level; 3]);
    for keys in ["/Square/Border[0 0 0]", "/Square/BS<</W 0>>", "/Square/C[]", "/Square/IC[0]/CA 0", "/Square/F 2"] {
        assert!(has_level(keys, 255), "{keys}");
    }
    assert!(has_level("/Square/AP<</N 5 0 R>>", 0) && has_level("/Square/AS/On/AP<</N<</On 5 0 R>>>>", 0));
}

/// A PDF whose catalog and page tree are objects 1 and 2, so `objects` must be numbered from 3.
fn pdf(pages: &str, objects: &[u8]) -> Vec<u8> {
    let catalog = "%PDF-1.4\n1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj\n";
    let tree = format!("2 0 obj <</Type/Pages/MediaBox[0 0 9 9]/Kids[{pages}]>> endobj\n");
    [catalog.as_bytes(), tree.as_bytes(), objects, b"trailer <</Root 1 0 R>>\n%%EOF"].concat()
}

/// Such a file's ninth and tenth bytes are pixels, and may equal those that mark a Canon raw file.
#[test]
fn a_tiff_is_known_whatever_its_first_pixels_are() {
    // The header, two pixels that spell the mark of Canon's raw files, and then the tags.
    let tags: [[u16; 2]; 7] = [[256, 2], [257, 1], [258, 8], [262, 1], [273, 8], [278, 1], [279, 2]];
    let entries = tags.into_iter().flat_map(|[tag, value]| [tag, 3, 1, 0, value, 0]);
    let directory = [7].into_iter().chain(entries).chain([0, 0]).flat_map(u16::to_le_bytes);
    assert_eq!(refusal(&Vec::from_iter(b"II*\0\x0a\0\0\0CR".iter().copied().chain(directory))), "");
}
