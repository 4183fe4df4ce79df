use image::codecs::jpeg::JpegEncoder;
use image::{ImageBuffer, ImageEncoder, ImageFormat};

use super::*;

const DIR: &str = "type = dir / path = classes";

/// 32 by 16, black on the left and white on the right, with this EXIF orientation.
fn jpeg(orientation: u8) -> Vec<u8> {
    let image = image::GrayImage::from_fn(32, 16, |x, _| [if x < 16 { 0 } else { 255 }].into());
    let exif = [
        b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0",
        &[orientation][..],
        &[0; 7],
    ]
    .concat();
    let mut bytes = Vec::new();
    let mut encoder = JpegEncoder::new(&mut bytes);
    encoder.set_exif_metadata(exif).unwrap();
    encoder.encode_image(&image).unwrap();
    bytes
}

#[test]
fn folders_are_classes_in_order_and_strays_are_skipped() {
    let project = Project::new("3:1:2", 2);
    project.write("classes/10/a.PNG", png(2, 1, |x, _| [x as u8, 20, 30, 255]));
    project.write("classes/9/deeper/b.png", png(2, 1, |_, _| [0; 4]));
    for stray in ["notes.txt", "9/Thumbs.db", "9/._b.png", ".cache/c.png"] {
        project.write(&format!("classes/{stray}"), "not an image");
    }
    let sets = project.open(DIR).unwrap();
    assert_eq!(sets.fitted.classes("out").unwrap(), ["9", "10"]);
    let expected = [
        [vec![255.; 6], vec![1., 0.]],
        [vec![0., 1., 20., 20., 30., 30.], vec![0., 1.]],
    ];
    assert_eq!(samples(&sets.train), expected);

    project.write("others/11/a.png", png(2, 1, |_, _| [0; 4]));
    let with_others = format!("{DIR} / [test_set] / type = dir / path = others");
    assert_refused(
        project.open(&with_others),
        &["`11`, which training did not have"],
    );
    assert_refused(
        Project {
            units: 3,
            ..project
        }
        .open(DIR),
        &["2 classes", "unit = 2"],
    );
}

#[test]
fn photos_are_turned_upright_and_resized() {
    let project = Project::new("1:2:2", 2);
    project.write("classes/a/plain.jpg", jpeg(1));
    project.write("classes/b/turned.jpg", jpeg(6));
    let bright = |sample: &Sample| Vec::from_iter(sample[0].iter().map(|&value| value > 128.0));
    let seen: Vec<_> = project.samples(DIR).iter().map(bright).collect();
    assert_eq!(
        seen,
        [[false, true, false, true], [false, false, true, true]]
    );

    project.write(
        "classes/a/plain.jpg",
        png(6, 2, |x, _| [x as u8, x as u8, x as u8, 255]),
    );
    assert_eq!(
        project.samples(&format!("{DIR} / resize = crop"))[0][0],
        [2., 3., 2., 3.]
    );
}

#[test]
fn every_damaged_file_is_named_at_the_start() {
    let project = Project::new("1:2:2", 2);
    let (photo, drawing) = (jpeg(1), png(8, 8, |x, y| [(x * y) as u8; 4]));
    project.write("classes/a/good.jpg", &photo);
    project.write("classes/a/cut.jpg", &photo[..photo.len() - 5]);
    project.write("classes/b/cut.png", &drawing[..drawing.len() / 2]);
    project.write("classes/b/empty.bmp", "");
    assert_refused(
        project.open(DIR),
        &[
            "cut.jpg: it is truncated",
            "cut.png",
            "empty.bmp: it is empty",
        ],
    );
}

#[test]
fn clips_become_mono_at_the_model_s_length() {
    let project = Project::new("1:1:3", 2);
    project.write(
        "classes/no/stereo.wav",
        wav(8000, 2, &[16384, 0, -8192, -8192]),
    );
    let long = wav(8000, 1, &[-32768, 0, 8192, 1, 1]);
    project.write("classes/yes/long.wav", &long);
    let keys = format!("{DIR} / sample_rate = 8000");
    let sets = project.open(&keys).unwrap();
    assert_eq!(
        port(&samples(&sets.train), 0),
        [[0.25, -0.25, 0.], [-1., 0., 0.25]]
    );
    assert_refused(
        project.predict(project.write("a.jpg", jpeg(1)), &sets.fitted),
        &["trained on sound"],
    );

    let piped = [&long[..40], &0x7fff_f000_u32.to_le_bytes(), &long[44..48]].concat();
    project.write("classes/yes/long.wav", piped);
    assert_eq!(project.samples(&keys)[1][0], [-1., 0., 0.]);
    project.write("classes/yes/long.wav", &long[..long.len() - 7]);
    assert_refused(project.open(&keys), &["long.wav: it is truncated"]);
}

fn encoded(image: impl Into<image::DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = std::io::Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

#[test]
fn sixteen_bits_are_kept_unless_the_weights_were_fitted_to_eight() {
    let project = Project::new("1:1:2", 2);
    let dim = ImageBuffer::from_fn(2, 1, |x, _| image::Luma([3 + 900 * x as u16]));
    let veiled = ImageBuffer::from_fn(2, 1, |x, _| image::LumaA([5_u16, [65535, 0][x as usize]]));
    let path = project.write("classes/a/dim.png", encoded(dim, ImageFormat::Png));
    project.write("classes/a/veiled.png", encoded(veiled, ImageFormat::Png));
    project.write("classes/b/plain.png", png(2, 1, |_, _| [7, 7, 7, 255]));
    assert_eq!(
        port(&project.samples(DIR), 0),
        [[3. / 257., 903. / 257.], [5. / 257., 255.], [7., 7.]]
    );
    let stored = serde_json::from_str(r#"{"media": {"images": {"crop": false}}}"#).unwrap();
    assert_eq!(
        samples(&project.predict(path, &stored).unwrap())[0][0],
        [0., 4.]
    );
}

#[test]
fn a_picture_s_identity_follows_its_pixels_alone() {
    let identities = |input_shape| {
        let project = Project::new(input_shape, 2);
        let shade = |x, y| (10 * x + y) as u8;
        let grey = image::GrayImage::from_fn(4, 2, |x, y| [shade(x, y)].into());
        let wide = image::DynamicImage::from(grey.clone()).into_rgb16();
        let folded = image::GrayImage::from_raw(2, 4, grey.to_vec()).unwrap();
        let opaque = png(4, 2, |x, y| [shade(x, y), shade(x, y), shade(x, y), 255]);
        project.write("classes/a/1.bmp", encoded(grey, ImageFormat::Bmp));
        project.write("classes/a/2.png", encoded(wide, ImageFormat::Png));
        project.write("classes/b/3.png", opaque);
        project.write("classes/b/4.png", encoded(folded, ImageFormat::Png));
        let source = project.open(DIR).unwrap().train.source;
        [0, 1, 2, 3].map(|index| source.identity(index).unwrap().unwrap())
    };
    let [first, second, third, other] = identities("1:2:2");
    assert!(first == second && first == third && first != other);
    assert_eq!(identities("3:5:5"), [first, first, first, other]);
}

#[test]
fn classes_that_differ_in_unicode_form_are_one() {
    let project = Project::new("1:1:1", 2);
    for folder in [
        "classes/the\u{301}",
        "classes/thé",
        "classes/eau",
        "others/THE\u{301}",
    ] {
        project.write(&format!("{folder}/1.png"), png(1, 1, |_, _| [0; 4]));
    }
    let keys = format!("{DIR} / [test_set] / type = dir / path = others");
    let sets = project.open(&keys).unwrap();
    assert_eq!(sets.fitted.classes("out").unwrap(), ["eau", "thé"]);
    assert_eq!(
        port(&samples(&sets.train), 1),
        [[1., 0.], [0., 1.], [0., 1.]]
    );
    assert_eq!(port(&samples(&sets.test.unwrap()), 1), [[0., 1.]]);
}

#[test]
fn formats_that_are_not_read_are_refused_by_name() {
    let project = Project::new("1:1:1", 2);
    let (heic, dot) = (b"\0\0\0\x18ftypheic", png(1, 1, |_, _| [0; 4]));
    let path = project.write("classes/a/1.heic", heic);
    project.write("classes/b/2.HEIC", heic);
    assert_refused(project.open(DIR), &["2 HEIC file", "1.heic", "PNG"]);
    assert_refused(project.predict(path, &Fitted::default()), &["is HEIC"]);
    project.write("classes/a/1.png", &dot);
    project.write("classes/b/3.png", &dot);
    project.write("classes/b/jingle.m4a", "no sample of an image model");
    assert_refused(project.open(DIR), &["1 HEIC file", "2.HEIC"]);
    project.write("classes/b/2.png", heic);
    assert_refused(project.open(DIR), &["2.png: despite its name it is HEIC"]);
    project.write("classes/b/2.png", &dot);
    assert_eq!(project.samples(DIR).len(), 3);
}

#[test]
fn a_picture_beside_its_converted_copy_is_one_sample() {
    let project = Project::new("1:1:1", 2);
    let dot = png(1, 1, |_, _| [0; 4]);
    for name in ["a/1.webp", "a/1.png", "b/2.gif"] {
        project.write(&format!("classes/{name}"), &dot);
    }
    assert_eq!(project.samples(DIR).len(), 2);
}
