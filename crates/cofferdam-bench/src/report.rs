//! Printing results, as a table or as JSON.

use std::io::{self, Write};

use crate::Row;
use crate::measure::Times;

/// The results of one group on one engine, printed as they come.
pub struct Report {
    group: &'static str,
    engine: &'static str,
    is_json: bool,
    ratios: Vec<(&'static str, f64)>,
}

impl Report {
    pub fn new(group: &'static str, engine: &'static str, is_json: bool) -> Self {
        Self { group, engine, is_json, ratios: Vec::new() }
    }

    pub fn row(&mut self, row: &Row, times: Times) -> io::Result<()> {
        let (Self { group, engine, .. }, Row { name, .. }) = (&self, row);
        let Times { ns, baseline_ns, ratio, margin, baseline, bytes } = times;
        let baseline = baseline.unwrap_or(row.baseline);
        if self.is_json {
            // Every string is one of our own constants, and needs no escaping.
            let names = format!(r#""group":"{group}","name":"{name}","engine":"{engine}""#);
            let baseline = format!(r#""baseline":"{baseline}","baseline_ns":{baseline_ns}"#);
            let memory = bytes.map(|(a, b)| format!(r#","bytes":{a},"baseline_bytes":{b}"#));
            let figures = format!(r#""ns":{ns},{baseline},"ratio":{ratio},"margin":{margin}"#);
            return writeln!(io::stdout(), "{{{names},{figures}{}}}", memory.unwrap_or_default());
        }
        if self.ratios.is_empty() {
            line([&format!("{group} ({engine})"), "time", "baseline", "ratio", "±", "against"])?;
        }
        self.ratios.push((name, ratio));
        line([
            name,
            &duration(ns),
            &duration(baseline_ns),
            &format!("{ratio:.2}"),
            &format!("{margin:.3}"),
            baseline,
        ])?;
        let Some((ours, theirs)) = bytes else { return Ok(()) };
        let ratio = format!("{:.2}", ours as f64 / theirs as f64);
        line(["  memory", &format!("{ours} B"), &format!("{theirs} B"), &ratio, "", baseline])
    }

    pub fn finish(self) -> io::Result<()> {
        let is_related =
            |a: &(_, _), b: &(_, _)| family(a.0).is_some() && family(a.0) == family(b.0);
        let mut means: Vec<_> = self
            .ratios
            .chunk_by(is_related)
            .filter(|it| it.len() > 2)
            .map(|rows| (rows, family(rows[0].0)))
            .collect();
        if means.is_empty() && self.ratios.len() > 1 {
            means.push((&self.ratios, None));
        }
        for (rows, family) in means {
            let logs: f64 = rows.iter().map(|(_, ratio)| ratio.ln()).sum();
            let (mean, of) =
                ((logs / rows.len() as f64).exp(), family.map(|it| format!("of {it}")));
            line(["geometric mean", "", "", &format!("{mean:.2}"), "", &of.unwrap_or_default()])?;
        }
        if self.ratios.is_empty() { Ok(()) } else { writeln!(io::stdout()) }
    }
}

/// What a row's name shares with those that differ only in a size at the end.
fn family(name: &str) -> Option<&str> {
    let (family, size) = name.rsplit_once('-')?;
    size.trim_end_matches(['k', 'm']).parse::<u32>().is_ok().then_some(family)
}

fn line([name, time, baseline, ratio, margin, against]: [&str; 6]) -> io::Result<()> {
    let text = format!("{name:<28}{time:>11}{baseline:>11}{ratio:>8}{margin:>8}  {against}");
    writeln!(io::stdout(), "{}", text.trim_end())
}

fn duration(ns: f64) -> String {
    match ns {
        ..1e3 => format!("{ns:.1} ns"),
        ..1e6 => format!("{:.2} µs", ns / 1e3),
        _ => format!("{:.2} ms", ns / 1e6),
    }
}
