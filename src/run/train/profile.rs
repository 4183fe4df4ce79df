//! `train --profile`: where a training step's time goes.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::json;

use crate::engine::{StepProfile, Traffic};
use crate::ranks::Ranks;
use crate::run::wording::{Table, Worded};

#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    milliseconds: f64,
    gflops_per_second: f64,
    /// Of the step, from 0 to 1.
    share: f64,
}

/// What the run's training steps have sent and fetched, by its key in JSON.
pub fn totals(traffic: Option<Traffic>, ranks: Ranks) -> Vec<(&'static str, u64)> {
    let of_device = traffic.into_iter().flat_map(|it| {
        [
            ("submissions", it.submissions),
            ("dispatches", it.dispatches),
            ("bytes_moved", it.bytes_moved),
            ("bytes_uploaded", it.bytes_uploaded),
            ("bytes_read_back", it.bytes_read_back),
        ]
    });
    let of_ranks = ranks
        .exchanged()
        .map(|counts| ["exchanges", "bytes_exchanged"].into_iter().zip(counts));
    of_device.chain(of_ranks.into_iter().flatten()).collect()
}

/// `profile` covers the `steps` on full batches, and `totals` cover `all_steps`.
pub fn worded(
    profile: &[StepProfile],
    steps: u64,
    totals: &[(&str, u64)],
    all_steps: u64,
) -> Worded {
    let layers = rows(profile, steps, |step| &step.layer);
    let kinds = rows(profile, steps, |step| step.kind);
    let total = rows(profile, steps, |_| "total");
    let mut json = json!({"event": "profile", "steps": steps, "total": total.first(), "layers": layers, "kinds": kinds});
    let mut text = String::new();
    for (title, rows) in [("layer", layers), ("kind of step", kinds)] {
        let mut table = Table::new(&[title, "ms/step", "GFLOP/s", "share"], 1);
        for row in rows.iter().chain(&total) {
            table.row([
                row.name.to_owned(),
                format!("{:.3}", row.milliseconds),
                format!("{:.1}", row.gflops_per_second),
                format!("{:.1}%", 100.0 * row.share),
            ]);
        }
        text += &format!("\n{table}\n");
    }
    for &(key, total) in totals {
        let each = total.div_ceil(all_steps);
        json[key] = each.into();
        text += &format!("{} per step: {each}\n", key.replace('_', " "));
    }
    Worded { text, json }
}

/// One row for each name, slowest first.
fn rows<'a>(
    profile: &'a [StepProfile],
    steps: u64,
    name: fn(&StepProfile) -> &str,
) -> Vec<Row<'a>> {
    let mut sums = BTreeMap::<&str, (f64, f64)>::new();
    for step in profile.iter().filter(|step| step.seconds > 0.0) {
        let (seconds, flops) = sums.entry(name(step)).or_default();
        *seconds += step.seconds;
        *flops += step.flops as f64;
    }
    let all_seconds: f64 = profile.iter().map(|step| step.seconds).sum();
    let row = |(name, (seconds, flops)): (&'a str, (f64, f64))| Row {
        name,
        milliseconds: 1e3 * seconds / steps as f64,
        gflops_per_second: flops / seconds / 1e9,
        share: seconds / all_seconds,
    };
    let mut rows: Vec<_> = sums.into_iter().map(row).collect();
    rows.sort_by(|a, b| b.share.total_cmp(&a.share));
    rows
}
