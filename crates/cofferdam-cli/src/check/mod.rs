//! `cofferdam check`.

mod survey;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use cofferdam::{Engine, Image};
use serde_json::{Value, json};

use self::survey::Survey;
use crate::Ending;
use crate::grants::Grants;
use crate::output::{self, escaped};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Loads a library in a domain, and says what it pulls in and what it might be refused
#[derive(Args)]
#[command(after_help = "The exit status is 0 if it loads, and otherwise 1. Loading may take 30s.")]
pub struct Check {
    /// A path, or a name to find as dlopen would, such as libz.so.1
    #[arg(value_hint = clap::ValueHint::FilePath)]
    library: OsString,

    #[command(flatten)]
    grants: Grants,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

type Surveys = Vec<(PathBuf, Survey)>;

impl Check {
    pub fn execute(self) -> Ending {
        let policy =
            self.grants.policy(|policy| policy.timeout(DEFAULT_TIMEOUT).discard_output())?;
        let loaded = Image::open_with(&self.library, &policy);
        let surveys = loaded.as_ref().map_or(Ok(Vec::new()), survey)?;
        output::print(match self.json {
            true => output::json_line(&self.for_programs(&loaded, &surveys)),
            false => self.for_people(&loaded, &surveys),
        })?;
        Ok(loaded.is_err().into())
    }

    fn for_programs(&self, loaded: &cofferdam::Result<Image>, surveys: &Surveys) -> Value {
        let file = |(path, survey): &(PathBuf, Survey)| {
            let needs = survey.needs.iter().map(|(need, functions)| {
                json!({ "what": need.what, "functions": functions, "advice": need.advice })
            });
            let instructions = survey.instructions.iter().map(|(name, places)| {
                json!({ "name": name, "count": places.len(), "first": format!("{:#x}", places[0]) })
            });
            json!({
                "path": path.to_string_lossy(),
                "needs": needs.collect::<Value>(),
                "refused_instructions": instructions.collect::<Value>(),
            })
        };
        let refusals = loaded.as_ref().map_or_else(|it| it.refusals().to_vec(), Image::refusals);
        json!({
            "library": self.library.to_string_lossy(),
            "loads": loaded.is_ok(),
            "engine": loaded.as_ref().ok().map(|image| image.engine().name()),
            "error": loaded.as_ref().err().map(output::error_json),
            "refusals": output::refusals_json(&refusals),
            "files": surveys.iter().map(file).collect::<Value>(),
        })
    }

    fn for_people(&self, loaded: &cofferdam::Result<Image>, surveys: &Surveys) -> String {
        let name = escaped(&self.library.to_string_lossy());
        let image = match loaded {
            Ok(image) => image,
            Err(error) => return format!("{name} does not load.\n\n{error:#}\n"),
        };
        let (mut files, mut needs, mut instructions) = (Vec::new(), Vec::new(), Vec::new());
        for (path, survey) in surveys {
            files.push(path.display().to_string());
            let file = path.file_name().unwrap_or_default().display();
            for (need, functions) in &survey.needs {
                let functions = Vec::from_iter(functions.iter().cloned()).join(", ");
                needs.push(format!("{file} may {} ({functions}): {}", need.what, need.advice));
            }
            for (name, places) in &survey.instructions {
                let more = if places.len() > 1 {
                    format!(" and {} more", places.len() - 1)
                } else {
                    String::new()
                };
                instructions.push(format!("{name} at {file}+{:#x}{more}", places[0]));
            }
        }
        let sections = [
            ("Files", files),
            ("Refused while it loaded", image.refusals().iter().map(ToString::to_string).collect()),
            ("What its imports suggest that it needs", needs),
            (
                "Instructions that fault if reached. Code that asks cpuid first avoids them",
                instructions,
            ),
        ];
        let mut page = format!("{name} loads, on the {} engine.\n", image.engine());
        for (heading, lines) in sections.into_iter().filter(|(_, lines)| !lines.is_empty()) {
            page += &format!("\n{heading}:\n");
            page.extend(lines.iter().map(|line| format!("  {}\n", escaped(line))));
        }
        page
    }
}

/// The C library and its loader are in every domain, and are known to work there.
fn survey(image: &Image) -> Result<Surveys, String> {
    let survey = |path: PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_runtime =
            ["libc.so.6", "libc-2.", "ld-linux-", "ld-2."].iter().any(|it| name.starts_with(it));
        let mut survey = if is_runtime { Survey::default() } else { Survey::of(&path)? };
        if image.engine() != Engine::Translate {
            survey.instructions.clear();
        }
        Ok((path, survey))
    };
    image.files().into_iter().map(survey).collect()
}
