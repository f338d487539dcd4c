//! Writes for people and scripts. Text may come from a guest, so control characters never get through.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use indicatif::HumanDuration;
use sandfork_api::{Map, State};
use serde::Serialize;

use crate::interrupt::Interrupted;

pub fn line(text: impl Display) -> Result<()> {
    lines([text])
}

pub fn lines(texts: impl IntoIterator<Item: Display>) -> Result<()> {
    let all: String = texts.into_iter().map(|text| printable(&text.to_string()) + "\n").collect();
    io::stdout().write_all(all.as_bytes()).map_err(write_failure)
}

pub fn json(value: &impl Serialize) -> Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?).map_err(write_failure)
}

pub fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<()> {
    let cells = rows.map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<_> = [heading.map(str::to_owned)].into_iter().chain(cells).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    lines(rows.iter().map(|row| {
        // The last column is free text of any length, and needs no padding.
        let padded = row[..N - 1].iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        (padded.collect::<String>() + &row[N - 1]).trim_end().to_owned()
    }))
}

/// A remark on standard error.
pub fn note(text: impl Display) {
    for line in text.to_string().lines() {
        let _ = writeln!(io::stderr(), "sandfork: {}", printable(line));
    }
}

/// A reader that has left, such as `head`, ends us the way it ends any other program.
pub fn write_failure(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Interrupted(libc::SIGPIPE).into(),
        _ => anyhow::Error::new(error).context("cannot write the output"),
    }
}

pub fn age(unix_secs: u64) -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    format!("{:#}", HumanDuration(now.saturating_sub(Duration::from_secs(unix_secs))))
}

pub fn tags(tags: &Map) -> String {
    tags.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

pub fn state(state: State) -> &'static str {
    match state {
        State::Running => "running",
        State::Suspended => "suspended",
    }
}

pub fn or_dash(text: Option<&str>) -> String {
    text.unwrap_or("-").to_owned()
}

fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}
