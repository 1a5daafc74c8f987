//! Finding symbols, with the guest's own `dlsym`, so that versions and IFUNC work as they do natively.

use cofferdam_runtime::elf::Import;
use cofferdam_runtime::memory::Rights;

use super::Domain;
use crate::image::in_guest;
use crate::{Error, ErrorKind, Function, Ptr, Result, Signature};

impl Domain {
    /// Like [`Image::function`](crate::Image::function), but for this domain alone: the result
    /// goes stale as any of its pointers does.
    ///
    /// This suits a [`set_up`](Self::set_up) that passes one guest function to another.
    pub fn function<S: Signature>(&mut self, name: &str) -> Result<Function<S>> {
        Ok(Function::new(self.function_address(name)?, self.lifecycle.epoch()))
    }

    /// Like [`Image::variable`](crate::Image::variable), but for this domain alone: the result
    /// goes stale as any of its pointers does. The variable may be thread-local.
    pub fn variable<T>(&mut self, name: &str) -> Result<Ptr<T>> {
        Ok(Ptr::new(self.symbol_address(name)?, self.lifecycle.epoch()))
    }

    /// Like [`Image::own_function`](crate::Image::own_function), but for this domain alone: the
    /// result goes stale as any of its pointers does.
    pub fn own_function<S: Signature>(&mut self, address: usize) -> Result<Function<S>> {
        self.make_ready()?;
        Ok(Function::new(self.own_function_address(address)?, self.lifecycle.epoch()))
    }

    /// The guest's address of the function that the host has at `address`.
    pub(super) fn own_function_address(&mut self, address: usize) -> Result<u64> {
        let (memory, library) = (self.monitor.memory(), self.lifecycle.library());
        let found = match &library.host_file {
            Some(file) if file.span.contains(&address) => {
                Some(self.lifecycle.runtime().own_bias.wrapping_add((address - file.bias) as u64))
            }
            _ => in_guest(&memory.modules(), address),
        };
        found.filter(|&found| memory.check(found, 1, Rights::EXEC).is_ok()).ok_or_else(|| {
            let message = format!(
                "the host's address {address:#x} is not code that {} has or links: make an image \
                 of the file that holds the function, with `Image::containing`",
                library.name.display()
            );
            Error::new(ErrorKind::MissingSymbol, message)
        })
    }

    /// The address of a variable that is at the same place in every domain of the image.
    pub(super) fn global_address(&mut self, name: &str) -> Result<u64> {
        let address = self.symbol_address(name)?;
        let info = self.alloc::<u8>(size_of::<libc::Dl_info>())?;
        // Thread-local storage lies in no file, and may have been allocated by this very look-up.
        if self.call_import::<fn(u64, Ptr<u8>) -> i32>(Import::Dladdr, (address, info))? == 0 {
            let message = format!("`{name}` is thread-local: look it up with `Domain::variable`");
            return Err(Error::new(ErrorKind::MissingSymbol, message));
        }
        Ok(address)
    }

    pub(super) fn function_address(&mut self, name: &str) -> Result<u64> {
        let address = self.symbol_address(name)?;
        if self.monitor.memory().check(address, 1, Rights::EXEC).is_err() {
            let message =
                format!("`{name}` is data, not a function: look it up with `Image::variable`");
            return Err(Error::new(ErrorKind::MissingSymbol, message));
        }
        Ok(address)
    }

    fn symbol_address(&mut self, name: &str) -> Result<u64> {
        let (symbol, version) = name
            .split_once('@')
            .map_or((name, ""), |(symbol, version)| (symbol, version.trim_start_matches('@')));
        let (symbol, version) = (self.copy_in_c_string(symbol)?, self.copy_in_c_string(version)?);
        let import = if name.contains('@') { Import::Dlvsym } else { Import::Dlsym };
        let args = (self.lifecycle.runtime().handle, symbol, version);
        let address = self.call_import::<fn(u64, Ptr<u8>, Ptr<u8>) -> u64>(import, args)?;
        self.free(version)?;
        self.free(symbol)?;
        if address == 0 {
            let library = self.lifecycle.library().name.display();
            let message = format!(
                "neither {library} nor the libraries that it links export `{name}`: check the \
                 spelling with `nm -D`, and give a C++ name mangled"
            );
            return Err(Error::new(ErrorKind::MissingSymbol, message));
        }
        Ok(address)
    }
}
