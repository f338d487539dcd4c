//! Prints each row as soon as it is measured.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Value, json};

use crate::finding::{Finding, Verdict};

/// Each heading, and its width in a plain table.
const COLUMNS: [(&str, usize); 9] = [
    ("Work", 44),
    ("n", 4),
    ("Median", 10),
    ("p95", 10),
    ("Baseline", 10),
    ("Ratio", 6),
    ("Limit", 18),
    ("Verdict", 11),
    ("Baseline is", 0),
];

/// What the figures depend on.
#[derive(Serialize)]
pub struct Setting {
    pub engine: String,
    pub emulated: bool,
    pub in_lab: bool,
    pub cpu: String,
    pub cores: usize,
    pub memory_mib: u64,
    pub kernel: String,
    pub file_system: String,
    pub quick: bool,
}

/// The error of a row that this host cannot run. It says why, and what to do.
#[derive(Debug)]
pub struct Skipped(pub String);

impl std::fmt::Display for Skipped {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Skipped {}

pub struct Report {
    setting: Setting,
    markdown: bool,
    rows: Vec<(&'static str, Result<Vec<Finding>>, Duration)>,
}

impl Report {
    pub fn begin(setting: Setting, markdown: bool) -> Result<Self> {
        let Setting { engine, cpu, cores, memory_mib, kernel, file_system, .. } = &setting;
        let label = match (setting.in_lab, setting.emulated) {
            (true, _) => " in the lab, EMULATED: only ratios within this run mean anything",
            (false, true) => ", EMULATED: only ratios within this run mean anything",
            (false, false) => " with KVM",
        };
        let mut out = io::stdout();
        writeln!(out, "Engine: {engine}{label}.")?;
        writeln!(out, "Host: {cpu}, {cores} cores, {memory_mib} MiB, Linux {kernel}, {file_system}.")?;
        writeln!(out, "A limit against bare allows one /healthz and one bare echo for each HTTP call.\n")?;
        let report = Self { setting, markdown, rows: Vec::new() };
        report.line(COLUMNS.map(|(heading, _)| heading.into()))?;
        if markdown {
            writeln!(out, "|---|--:|--:|--:|--:|--:|--:|---|---|")?;
        }
        Ok(report)
    }

    pub fn add(&mut self, name: &'static str, outcome: Result<Vec<Finding>>, took: Duration) -> Result<()> {
        match &outcome {
            Ok(findings) => findings.iter().try_for_each(|finding| self.line(cells(finding)))?,
            Err(error) => {
                let mut cells: [String; _] = Default::default();
                cells[0] = name.into();
                cells[7] = if error.is::<Skipped>() { "skipped" } else { "FAILED" }.into();
                cells[8] = format!("{error:#}").replace(char::is_control, " ");
                self.line(cells)?;
            }
        }
        self.rows.push((name, outcome, took));
        Ok(())
    }

    pub fn end(&self, took: Duration, json_file: Option<&Path>) -> Result<()> {
        let (held, missed) = (self.count(Verdict::Holds), self.count(Verdict::Missed));
        writeln!(io::stdout(), "\nTargets: {held} held, {missed} missed, in {} s.", took.as_secs())?;
        let Some(path) = json_file else { return Ok(()) };
        let rows = self.rows.iter().map(|(name, outcome, took)| {
            let (field, value) = match outcome {
                Ok(findings) => ("findings", findings.iter().map(finding_json).collect()),
                Err(error) if error.is::<Skipped>() => ("skipped", Value::from(error.to_string())),
                Err(error) => ("error", format!("{error:#}").into()),
            };
            json!({ "name": name, "seconds": took.as_secs_f64(), field: value })
        });
        let document = json!({ "setting": self.setting, "rows": rows.collect::<Value>() });
        std::fs::write(path, format!("{document}\n"))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn has_failures(&self) -> bool {
        self.rows.iter().any(|(_, outcome, _)| outcome.as_ref().is_err_and(|error| !error.is::<Skipped>()))
    }

    pub fn has_misses(&self) -> bool {
        self.count(Verdict::Missed) > 0
    }

    fn count(&self, verdict: Verdict) -> usize {
        let findings = self.rows.iter().flat_map(|(_, outcome, _)| outcome).flatten();
        findings.filter(|finding| finding.verdict() == verdict).count()
    }

    fn line(&self, cells: [String; COLUMNS.len()]) -> io::Result<()> {
        if self.markdown {
            return writeln!(io::stdout(), "| {} |", cells.map(|cell| cell.replace('|', "\\|")).join(" | "));
        }
        let padded = cells.iter().zip(COLUMNS).enumerate().map(|(index, (cell, (_, width)))| match index {
            1..=6 => format!("{cell:>width$}"),
            _ => format!("{cell:width$}"),
        });
        writeln!(io::stdout(), "{}", padded.collect::<Vec<_>>().join("  "))
    }
}

/// Three significant digits or more.
fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| value.abs() < bound).count();
    format!("{value:.decimals$}")
}

fn cells(finding: &Finding) -> [String; COLUMNS.len()] {
    let amount = |value| format!("{} {}", figure(value), finding.unit);
    let baseline = finding.baseline_samples.median();
    let verdict = match finding.verdict() {
        Verdict::Holds => "holds",
        Verdict::Missed => "MISSED",
        Verdict::GoalMet => "goal met",
        Verdict::GoalMissed => "goal missed",
        Verdict::NoLimit => "no limit",
    };
    [
        finding.title.clone(),
        finding.samples.0.len().to_string(),
        amount(finding.samples.median()),
        amount(finding.samples.p95()),
        amount(baseline),
        figure(finding.ratio()),
        finding.limit().map_or_default(|limit| format!("{} ({})", figure(limit / baseline), amount(limit))),
        verdict.into(),
        finding.baseline_name.clone() + &finding.note.as_ref().map_or_default(|note| format!("; {note}")),
    ]
}

fn finding_json(finding: &Finding) -> Value {
    let mut value = json!(finding);
    value["median"] = finding.samples.median().into();
    value["p95"] = finding.samples.p95().into();
    value["baseline"] = finding.baseline_samples.median().into();
    value["ratio"] = finding.ratio().into();
    value["limit"] = finding.limit().into();
    value["verdict"] = json!(finding.verdict());
    value
}
