use image::ImageEncoder;
use image::codecs::jpeg::JpegEncoder;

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
