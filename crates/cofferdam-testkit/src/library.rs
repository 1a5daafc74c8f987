//! One interface to a shared library, whether it is loaded natively or in a domain.
//!
//! Code that is written against it makes the same calls on both sides, so the two can be compared.
//! Arguments, results and addresses are plain words, and the caller answers for them as a C
//! programmer would.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;

use cofferdam::{Domain, Function, Image, Policy, Ptr};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Stands for any function of integers and pointers, since C ignores arguments to spare.
type Words = fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64) -> u64;
type NativeWords = extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64) -> u64;

#[derive(Clone, Copy)]
pub enum Place<'a> {
    Native,
    Domain(&'a Policy),
}

pub struct Library {
    loaded: Loaded,
    addresses: BTreeMap<&'static str, u64>,
}

enum Loaded {
    Native(Native),
    Domain(Image, Box<Domain>),
}

impl Library {
    pub fn open(name: impl AsRef<OsStr>, place: Place) -> Result<Self> {
        let loaded = match place {
            Place::Native => Loaded::Native(Native::open(name)?),
            Place::Domain(policy) => {
                let image = Image::open_with(name, policy)?;
                let domain = Box::new(image.spawn()?);
                Loaded::Domain(image, domain)
            }
        };
        Ok(Self { loaded, addresses: BTreeMap::new() })
    }

    /// The same library in another of its image's domains.
    pub fn beside(&self, domain: Domain) -> Self {
        let Loaded::Domain(image, _) = &self.loaded else { panic!("the library is native") };
        Self {
            loaded: Loaded::Domain(image.clone(), Box::new(domain)),
            addresses: self.addresses.clone(),
        }
    }

    /// The same library in clones of one of its domains: none under keys, which must refuse.
    pub fn clones(&self, checkpoint: &cofferdam::Checkpoint, count: usize) -> Vec<Self> {
        let domains = (0..count).filter_map(|_| crate::clone_of(checkpoint));
        domains.map(|domain| self.beside(domain)).collect()
    }

    /// For what only a domain can do.
    pub fn domain(&mut self) -> &mut Domain {
        let Loaded::Domain(_, domain) = &mut self.loaded else { panic!("the library is native") };
        domain
    }

    /// The address of a function in the library, or in one that it links.
    pub fn function(&mut self, name: &'static str) -> Result<u64> {
        if let Some(&address) = self.addresses.get(name) {
            return Ok(address);
        }
        let address = match &self.loaded {
            Loaded::Native(native) => native.symbol(name)? as u64,
            Loaded::Domain(image, _) => image.function::<Words>(name)?.address(),
        };
        self.addresses.insert(name, address);
        Ok(address)
    }

    pub fn call(&mut self, name: &'static str, args: &[u64]) -> Result<u64> {
        let address = self.function(name)?;
        let mut words = [0; 11];
        words[..args.len()].copy_from_slice(args);
        match &mut self.loaded {
            Loaded::Native(_) => {
                // SAFETY: `dlsym` gave the address, and the caller follows the C prototype.
                let function = unsafe { std::mem::transmute::<u64, NativeWords>(address) };
                let [a, b, c, d, e, f, g, h, i, j, k] = words;
                Ok(function(a, b, c, d, e, f, g, h, i, j, k))
            }
            Loaded::Domain(_, domain) => {
                Ok(domain.call(&Function::<Words>::from_ptr(Ptr::at(address)), words.into())?)
            }
        }
    }

    /// Calls a function that returns an `int`.
    pub fn status(&mut self, name: &'static str, args: &[u64]) -> Result<i32> {
        Ok(self.call(name, args)? as i32)
    }

    /// Calls a function that returns the `int` `wanted` when all is well.
    pub fn expect(&mut self, wanted: i32, name: &'static str, args: &[u64]) -> Result<()> {
        match self.status(name, args)? {
            status if status == wanted => Ok(()),
            status => Err(format!("{name} returned {status}, not {wanted}").into()),
        }
    }

    /// Calls a function that returns null when it fails.
    pub fn create(&mut self, name: &'static str, args: &[u64]) -> Result<u64> {
        match self.call(name, args)? {
            0 => Err(format!("{name} returned null").into()),
            address => Ok(address),
        }
    }

    /// Allocates zeros.
    pub fn alloc(&mut self, length: usize) -> Result<u64> {
        self.put(&vec![0; length])
    }

    /// Allocates a copy of `bytes`.
    pub fn put(&mut self, bytes: &[u8]) -> Result<u64> {
        let address = match &mut self.loaded {
            // SAFETY: `malloc` takes any size.
            Loaded::Native(_) => unsafe { libc::malloc(bytes.len().max(1)) as u64 },
            Loaded::Domain(_, domain) => return Ok(domain.copy_in(bytes)?.address()),
        };
        assert_ne!(address, 0, "out of memory");
        self.write(address, bytes).and(Ok(address))
    }

    pub fn put_text(&mut self, text: &str) -> Result<u64> {
        self.put(CString::new(text)?.as_bytes_with_nul())
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        match &mut self.loaded {
            // SAFETY: the caller names an allocation that is this long.
            Loaded::Native(_) => unsafe {
                (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len());
            },
            Loaded::Domain(_, domain) => domain.write_slice(Ptr::at(address), bytes)?,
        }
        Ok(())
    }

    pub fn write_word(&mut self, address: u64, word: u64) -> Result<()> {
        self.write(address, &word.to_le_bytes())
    }

    pub fn read(&self, address: u64, length: u64) -> Result<Vec<u8>> {
        Ok(match &self.loaded {
            // SAFETY: the caller names an allocation that is this long.
            Loaded::Native(_) => unsafe {
                std::slice::from_raw_parts(address as *const u8, length as usize).to_vec()
            },
            Loaded::Domain(_, domain) => domain.copy_out(Ptr::at(address), length as usize)?,
        })
    }

    pub fn read_word(&self, address: u64) -> Result<u64> {
        Ok(u64::from_le_bytes(self.read(address, 8)?[..].try_into()?))
    }

    pub fn read_u32(&self, address: u64) -> Result<u32> {
        Ok(u32::from_le_bytes(self.read(address, 4)?[..].try_into()?))
    }

    /// Calls a function that returns a string.
    pub fn text(&mut self, name: &'static str, args: &[u64]) -> Result<String> {
        let address = self.create(name, args)?;
        let text = match &self.loaded {
            // SAFETY: the caller names a function that returns a string, and it is not null.
            Loaded::Native(_) => unsafe { CStr::from_ptr(address as *const _).to_owned() },
            Loaded::Domain(_, domain) => domain.read_c_string(Ptr::at(address))?,
        };
        Ok(text.to_string_lossy().into_owned())
    }
}

/// A library in this process, which is never unloaded.
#[derive(Clone, Copy)]
pub struct Native(*mut c_void);

impl Native {
    pub fn open(name: impl AsRef<OsStr>) -> Result<Self> {
        let name = CString::new(name.as_ref().as_bytes())?;
        // SAFETY: the name is a C string, and the libraries that we name are trusted.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        if handle.is_null() {
            // SAFETY: after a failure, `dlerror` returns a string.
            return Err(unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy().into());
        }
        Ok(Self(handle))
    }

    pub fn symbol(self, name: &str) -> Result<*mut c_void> {
        // SAFETY: the handle is from `dlopen`, and the name is a C string.
        let address = unsafe { libc::dlsym(self.0, CString::new(name)?.as_ptr()) };
        if address.is_null() { Err(format!("no symbol {name}").into()) } else { Ok(address) }
    }
}
