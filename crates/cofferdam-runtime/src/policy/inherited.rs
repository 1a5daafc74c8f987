//! What a guest inherits from its host with no grant: the time zone and the locale.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use cofferdam_os::host::environment::{self, Stamp};

use super::Policy;

/// The C library's categories of locale, each with the variable that chooses it.
const CATEGORIES: [(i32, &str); 12] = [
    (libc::LC_ADDRESS, "LC_ADDRESS"),
    (libc::LC_COLLATE, "LC_COLLATE"),
    (libc::LC_CTYPE, "LC_CTYPE"),
    (libc::LC_IDENTIFICATION, "LC_IDENTIFICATION"),
    (libc::LC_MEASUREMENT, "LC_MEASUREMENT"),
    (libc::LC_MESSAGES, "LC_MESSAGES"),
    (libc::LC_MONETARY, "LC_MONETARY"),
    (libc::LC_NAME, "LC_NAME"),
    (libc::LC_NUMERIC, "LC_NUMERIC"),
    (libc::LC_PAPER, "LC_PAPER"),
    (libc::LC_TELEPHONE, "LC_TELEPHONE"),
    (libc::LC_TIME, "LC_TIME"),
];

/// The variables that say where the C library finds time zones, locales and character sets.
const PLACES: [&str; 3] = ["GCONV_PATH", "LOCPATH", "TZDIR"];

/// The host's settings at one moment, less those that the policy's own variables override.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inherited {
    pub variables: BTreeMap<OsString, OsString>,
    /// What to pass to `setlocale`, for each category that is not in the C locale.
    pub locale: BTreeMap<i32, CString>,
}

/// What a guest has inherited, and the means to tell that the host still has that.
pub struct HostState {
    pub stamp: Stamp,
    pub inherited: Arc<Inherited>,
}

impl HostState {
    pub fn now(policy: &Policy) -> Self {
        Self {
            stamp: Stamp::of(Inherited::is_variable),
            inherited: Arc::new(Inherited::now(policy)),
        }
    }
}

impl Inherited {
    pub fn time_zone(&self) -> [Option<&OsString>; 2] {
        ["TZ", "TZDIR"].map(|name| self.variables.get(OsStr::new(name)))
    }

    fn is_variable(name: &[u8]) -> bool {
        matches!(name, b"TZ" | b"LANG" | b"LANGUAGE" | b"LC_ALL")
            || PLACES.iter().any(|variable| variable.as_bytes() == name)
            || CATEGORIES.iter().any(|(_, variable)| variable.as_bytes() == name)
    }

    pub fn now(policy: &Policy) -> Self {
        let mut variables: BTreeMap<_, _> =
            std::env::vars_os().filter(|(name, _)| Self::is_variable(name.as_bytes())).collect();
        let overrides = |name: &str| {
            let name = OsStr::new(name);
            policy.env.get(name).is_some_and(|value| variables.get(name) != Some(value))
        };
        let has_own_locale = overrides("LC_ALL") || overrides("LANG");
        let locale = CATEGORIES.iter().filter_map(|&(category, name)| {
            let hosts = environment::locale(category).filter(|name| **name != *c"C")?;
            // An empty name has the guest choose by its own variables.
            Some((category, if has_own_locale || overrides(name) { c"".into() } else { hosts }))
        });
        let locale = locale.collect();

        let has_own_category = CATEGORIES.iter().any(|(_, name)| overrides(name));
        if has_own_locale {
            variables.retain(|name, _| name == "TZ" || PLACES.iter().any(|place| name == place));
        } else if has_own_category
            && let Some(all) = variables.remove(OsStr::new("LC_ALL")).filter(|all| !all.is_empty())
        {
            // `LC_ALL` would outrank the policy's variable.
            variables.extend(CATEGORIES.map(|(_, name)| (name.into(), all.clone())));
        }
        variables.retain(|name, _| !policy.env.contains_key(name));
        Self { variables, locale }
    }

    /// The policy, with these variables as if they had been set in it.
    pub fn add_to(&self, policy: &Policy) -> Policy {
        self.variables.iter().fold(policy.clone(), |policy, (name, value)| policy.env(name, value))
    }
}
