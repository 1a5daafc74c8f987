//! Making vaults.

use std::path::Path;

use cofferdam_os::checked::Checked;
use cofferdam_os::fork::Mutex;
use cofferdam_os::pkey::{self, Key};

use super::{Technique, Vault, VaultStack, explain, file};
use crate::sys::{Contents, Stack, VaultConfig, VaultError};
use crate::{Error, ErrorKind, Result};

const MAX_NAME: usize = 256;
const MAX_BYTES: usize = 4 << 30;
const MIN_STACK: usize = 16 << 10;

/// Options for vaults, from [`Vault::builder`]. One builder can make many.
#[derive(Clone, Debug)]
#[must_use]
pub struct VaultBuilder {
    name: String,
    technique: Technique,
    is_secret: bool,
    must_lock: bool,
    prefers_keys: bool,
    pub(crate) is_code: bool,
}

impl VaultBuilder {
    pub(super) fn new(name: &str) -> Self {
        let (name, technique) = (name.into(), Technique::Auto);
        Self {
            name,
            technique,
            is_secret: true,
            must_lock: true,
            prefers_keys: false,
            is_code: false,
        }
    }

    /// Lets `Auto` take a protection key when one is free. For a vault whose scopes run only our
    /// own code, where the technique makes no visible difference.
    pub(super) fn prefer_keys(self) -> Self {
        Self { prefers_keys: true, ..self }
    }

    /// Chooses the technique. If this machine lacks it, making a vault fails.
    pub fn technique(self, technique: Technique) -> Self {
        Self { technique, ..self }
    }

    /// Lets all of the process read the vault at any time. Writing still takes a scope.
    pub fn integrity_only(self) -> Self {
        Self { is_secret: false, ..self }
    }

    /// Lets all of the process run the vault's bytes as code, except while a scope writes them.
    /// Reading still takes a scope, which opens the vault as under [`Technique::Pages`].
    ///
    /// All such vaults share one protection key. Without one, making the vault fails.
    pub fn execute_only(self) -> Self {
        Self { is_code: true, ..self }
    }

    /// Carries on if the memory cannot be locked, which is otherwise an error.
    pub fn allow_swap(self) -> Self {
        Self { must_lock: false, ..self }
    }

    /// A vault of up to 4 GiB of zeros.
    pub fn bytes(&self, length: usize) -> Result<Vault> {
        self.finish(Contents::zeros(self.config_for(length)?, length))
    }

    /// A vault for one value. `initial` passes through ordinary memory, so for a secret start with
    /// a blank one and fill it in a scope. Whatever the value points to stays outside.
    pub fn value<T: Copy>(&self, initial: T) -> Result<Vault<T>> {
        self.finish(Contents::new(self.config_for(size_of::<T>())?, initial))
    }

    /// A vault with the contents of a file, which the kernel copies straight into it. A pipe or
    /// another file of unknown size can have up to 16 MiB.
    pub fn file(&self, path: impl AsRef<Path>) -> Result<Vault> {
        file::read(self, path.as_ref())
    }

    /// A stack of at least 16 KiB, which is always secret.
    pub fn stack(&self, length: usize) -> Result<VaultStack> {
        if length < MIN_STACK {
            return Err(self.invalid(&format!("a stack needs {MIN_STACK} bytes, not {length}")));
        } else if !self.is_secret || self.is_code {
            return Err(self.invalid("a stack cannot be integrity-only or execute-only"));
        }
        let stack = Stack::new(self.config_for(length)?, length);
        stack.map(VaultStack).map_err(|error| explain("make", &self.label(), error))
    }

    pub(crate) fn config(&self) -> Result<VaultConfig> {
        if self.name.len() > MAX_NAME {
            let message =
                format!("a vault's name can have {MAX_NAME} bytes, not {}", self.name.len());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let Self { is_secret, must_lock, .. } = *self;
        let code_key = self.is_code.then(|| self.code_key()).transpose()?;
        let label = self.label().into_boxed_str();
        let lacking = |why| {
            let message = format!("cannot make the vault {label}: {why}: use auto or pages");
            Err(Error::new(ErrorKind::Unsupported, message))
        };
        let technique = match (self.technique, pkey::check()) {
            (Technique::Auto, Ok(())) if self.prefers_keys => Technique::Keys,
            (Technique::Auto, _) => Technique::Pages,
            (Technique::Keys, Err(why)) => return lacking(why),
            (Technique::Keys, Ok(())) if !pkey::sees_new_threads() => {
                return lacking(
                    "this C library does not show when a thread inherits protection keys",
                );
            }
            (named, _) => named,
        };
        let may_fall_back = self.technique == Technique::Auto;
        Ok(VaultConfig { label, technique, may_fall_back, is_secret, must_lock, code_key })
    }

    /// The key that keeps execute-only vaults from being read. No thread ever opens it.
    fn code_key(&self) -> Result<Key> {
        static KEY: Mutex<Option<Checked<Key>>> = Mutex::new(None);
        if !self.is_secret {
            return Err(self.invalid("it cannot be both integrity-only and execute-only"));
        } else if !matches!(self.technique, Technique::Auto | Technique::Pages) {
            return Err(self.invalid("an execute-only vault opens by mprotect: use auto or pages"));
        }
        let mut key = KEY.lock();
        *key = key.take().or_else(|| Key::set_aside().map(Checked::new));
        key.as_deref().copied().ok_or_else(|| {
            let why = pkey::check().err().unwrap_or("all are in use");
            let message = format!(
                "cannot make the vault {}: execute-only memory needs a protection key, and {why}: \
                 run the code in a domain with execute_only_code, under the translate engine",
                self.label()
            );
            Error::new(ErrorKind::Unsupported, message)
        })
    }

    pub(crate) fn finish<T: ?Sized>(
        &self,
        made: Result<Contents<T>, VaultError>,
    ) -> Result<Vault<T>> {
        let contents = made.map_err(|error| explain("make", &self.label(), error))?;
        Ok(Vault { contents, blocks: Default::default() })
    }

    pub(crate) fn invalid(&self, why: &str) -> Error {
        let message = format!("cannot make the vault {}: {why}", self.label());
        Error::new(ErrorKind::InvalidInput, message)
    }

    fn config_for(&self, length: usize) -> Result<VaultConfig> {
        let config = self.config()?;
        if length > MAX_BYTES {
            return Err(self.invalid(&format!("{length} bytes is past the limit of 4 GiB")));
        }
        Ok(config)
    }

    fn label(&self) -> String {
        format!("{:?}", self.name)
    }
}
