//! The ways to keep a vault closed.

use std::fmt;
use std::str::FromStr;

use crate::{Error, ErrorKind};

/// How a [`Vault`](crate::Vault) is kept closed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Technique {
    /// [`Pages`](Self::Pages), which behaves alike on every CPU. Only a
    /// [`ShadowStack`](crate::ShadowStack), which no other thread opens, gets keys where there are
    /// any.
    #[default]
    Auto,
    /// Protection keys. A scope opens the vault to its own thread alone.
    Keys,
    /// `mprotect`. The vault is open to every thread while any has a scope.
    Pages,
    /// Encrypted and authenticated, except while any thread has a scope.
    Cipher,
}

impl Technique {
    /// Every technique, whether or not this machine has it.
    pub const ALL: &[Self] = &[Self::Auto, Self::Keys, Self::Pages, Self::Cipher];

    /// The technique's name in text, such as `"keys"`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Keys => "keys",
            Self::Pages => "pages",
            Self::Cipher => "cipher",
        }
    }

    /// True if this machine has the technique.
    pub fn is_available(self) -> bool {
        self != Self::Keys || cofferdam_os::pkey::check().is_ok()
    }
}

impl fmt::Display for Technique {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Technique {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.iter().copied().find(|technique| technique.name() == name).ok_or_else(|| {
            let message =
                format!("no technique is called {name:?}: use auto, keys, pages or cipher");
            Error::new(ErrorKind::InvalidInput, message)
        })
    }
}
