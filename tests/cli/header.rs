//! `include/trainer.h` is what `src/capi` makes.

use std::fs;

use crate::repository;

#[test]
fn the_header_is_up_to_date() {
    let config = cbindgen::Config::from_file(repository("include/cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new()
        .with_config(config)
        .with_src(repository("src/capi/mod.rs"));
    let (path, mut made) = (repository("include/trainer.h"), Vec::new());
    builder.generate().unwrap().write(&mut made);
    if std::env::var_os("TRAINER_WRITE_HEADER").is_some() {
        fs::write(&path, &made).unwrap();
    }
    assert!(
        fs::read(path).unwrap() == made,
        "run `TRAINER_WRITE_HEADER=1 cargo test header`"
    );
}
