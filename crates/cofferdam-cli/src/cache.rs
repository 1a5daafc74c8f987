//! `cofferdam cache`.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, Subcommand};
use cofferdam::Image;
use cofferdam::embed::DiskCache;

use crate::grants::Grants;
use crate::{Ending, output};

const LOAD_TIMEOUT: Duration = Duration::from_secs(30);

const IS_OFF: &str = "the cache is off: set COFFERDAM_CACHE to an absolute path";

const VARIABLES: &str = "\
The cache is in $XDG_CACHE_HOME/cofferdam or ~/.cache/cofferdam. COFFERDAM_CACHE=DIRECTORY moves it,
COFFERDAM_CACHE=off turns it off, and COFFERDAM_CACHE_SIZE bounds it, by default to 256M.";

/// Shows the translations that are kept on disk, clears them, or adds a library's
#[derive(Args)]
#[command(after_help = VARIABLES)]
pub struct Cache {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Removes all of them
    Clear,
    /// Translates a library, so that no program's first call to it has to
    Prepare {
        /// A path or a name, as the program will give it, such as libz.so.1
        #[arg(value_hint = clap::ValueHint::FilePath)]
        library: OsString,

        #[command(flatten)]
        grants: Box<Grants>,
    },
}

impl Cache {
    pub fn execute(self) -> Ending {
        match (self.action, DiskCache::current()) {
            (None, None) => output::print(format!("{IS_OFF}\n"))?,
            (Some(_), None) => return Err(IS_OFF.into()),
            (None, Some(cache)) => show(&cache)?,
            (Some(Action::Clear), Some(cache)) => cache.clear()?,
            (Some(Action::Prepare { library, grants }), Some(cache)) => {
                cache.usage()?;
                let policy = grants.policy(|it| it.timeout(LOAD_TIMEOUT).discard_output())?;
                Image::open_with(library, &policy)?.prepare()?;
                show(&cache)?;
            }
        }
        Ok(0)
    }
}

fn show(cache: &DiskCache) -> Result<(), Box<dyn std::error::Error>> {
    let (files, bytes) = cache.usage()?;
    let [used, limit] = [bytes, cache.limit()].map(|bytes| bytes as f64 / f64::from(1 << 20));
    let path = output::escaped(&cache.path().to_string_lossy());
    Ok(output::print(format!("{path}: {files} files, {used:.1} of {limit:.1} MiB\n"))?)
}
