//! Each epoch's figures as TensorBoard's events: protocol buffers in TFRecord frames.

use std::time::SystemTime;

use prost::Message;

use super::epoch::EpochRecord;

/// TensorBoard reads any file whose name has `tfevents` in it.
pub const EVENTS_FILE: &str = "events.out.tfevents.trainer";

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// A member of a `oneof`, so that 0 must be written too.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

/// What starts a file.
pub fn header() -> Vec<u8> {
    framed(Event {
        file_version: Some("brain.Event:2".to_owned()),
        ..Event::default()
    })
}

pub fn event(record: &EpochRecord) -> Vec<u8> {
    let validation = record
        .validation
        .iter()
        .filter_map(|(name, value)| Some((name.replacen('_', "/", 1), value.as_f64()?)));
    let figures = [
        ("train/loss".to_owned(), record.train_loss),
        ("epoch".to_owned(), record.epoch as f64),
    ]
    .into_iter()
    .chain(validation);
    let value = figures
        .map(|(tag, value)| Scalar {
            tag,
            simple_value: Some(value as f32),
        })
        .collect();
    framed(Event {
        step: record.steps,
        summary: Some(Summary { value }),
        ..Event::default()
    })
}

fn framed(mut event: Event) -> Vec<u8> {
    event.wall_time = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs_f64();
    let checksum = |bytes: &[u8]| {
        crc32c::crc32c(bytes)
            .rotate_right(15)
            .wrapping_add(0xa282_ead8)
            .to_le_bytes()
    };
    let bytes = event.encode_to_vec();
    let length = (bytes.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &bytes, &checksum(&bytes)].concat()
}
