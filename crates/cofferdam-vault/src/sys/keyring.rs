//! The process's own keys: one to encrypt vaults, and one to seal pointers.
//!
//! The keys are made in their page and never leave it. The page has a protection key that nothing
//! else shares, or else is closed with `mprotect`, and is open only while our own code uses it.

use std::hash::Hasher;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cofferdam_os::checked::{Checked, CheckedGuard, CheckedMutex};
use cofferdam_os::fork::{self, OnceLock};
use cofferdam_os::pkey::Key;
use cofferdam_os::scrub::wipe;
use ring::aead::{self, AES_256_GCM, Aad, LessSafeKey, Tag, UnboundKey};
use rustix::io::Errno;
use rustix::mm::ProtFlags;
use siphasher::sip::SipHasher24;

use super::VaultError;
use super::area::Area;
use super::backing::{Backing, BackingKind};
use super::nonce::{Nonce, Nonces, fill_randomly};
use super::scrub::{Scrubber, on_spare_stack};

static KEYRING: OnceLock<Keyring> = OnceLock::new();

pub(super) struct Keyring {
    area: Area,
    /// The page's protection key, or the host's if none is free. A vault's pages are under it while
    /// they are being parked or unparked.
    pub key: Checked<Key>,
    /// Without a protection key, the number of threads that have the page open.
    openers: CheckedMutex<usize>,
    is_hidden: bool,
    is_locked: AtomicBool,
    nonces: Nonces,
    after_cipher: Checked<Scrubber>,
    after_mac: Checked<Scrubber>,
}

#[repr(C)]
struct Keys {
    /// Wiped once `cipher` is made from it.
    seed: [u8; 32],
    mac: [u64; 2],
    cipher: LessSafeKey,
}

/// The keyring, while this thread can read it.
pub(super) struct OpenKeyring<'a> {
    keyring: &'a Keyring,
    keys: &'a Keys,
}

/// The nonce and tag that authenticate a vault's bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct AuthTag {
    nonce: Nonce,
    tag: [u8; 16],
}

impl Keyring {
    pub fn get(must_lock: bool) -> Result<&'static Self, VaultError> {
        static ONE_AT_A_TIME: fork::Mutex<()> = fork::Mutex::new(());
        let _guard = ONE_AT_A_TIME.lock();
        let keyring = match KEYRING.get() {
            Some(keyring) => keyring,
            None => Self::new().map(|new| KEYRING.get_or_init(|| new))?,
        };
        if must_lock && !keyring.is_locked.load(Relaxed) {
            keyring.with(|_| keyring.area.lock()).map_err(VaultError::CannotLock)?;
            keyring.is_locked.store(true, Relaxed);
        }
        Ok(keyring)
    }

    #[inline(always)]
    pub fn existing() -> Option<&'static Self> {
        KEYRING.get()
    }

    fn new() -> Result<Self, Errno> {
        super::add_hooks();
        let (area, nonces) = (Area::new(size_of::<Keys>(), ProtFlags::empty())?, Nonces::new()?);
        let sample = sample_keys();
        let mut buffer = vec![0; 8 << 10];
        let after_cipher =
            Scrubber::for_work_like(|| use_cipher_in_every_way(&sample, &mut buffer))?;
        let after_mac = Scrubber::for_work_like(|| _ = std::hint::black_box(sample.mac([0; 3])))?;

        let backing = Backing::best(area.len()).or_else(|_| Backing::swappable(area.len()))?;
        let is_locked = AtomicBool::new(backing.kind != BackingKind::Swappable);
        let (is_hidden, openers) = (backing.kind == BackingKind::Hidden, CheckedMutex::new(0));
        let key = Key::set_aside().unwrap_or(Key::HOST);
        backing.put_under(key)?;
        let mut made = Ok(());
        // SAFETY: the backing is a page of zeros, and nothing else refers to it or to the area. No
        // scope uses a key that is set aside.
        unsafe {
            key.with_access(|| on_spare_stack(|| made = make_keys(backing.pointer().cast())))?;
            made.and_then(|()| backing.move_to(&area))?;
            if key == Key::HOST {
                area.reprotect(ProtFlags::empty())?;
            }
        }
        let [after_cipher, after_mac] = [after_cipher, after_mac].map(Checked::new);
        let key = Checked::new(key);
        Ok(Self { area, key, openers, is_hidden, is_locked, nonces, after_cipher, after_mac })
    }

    /// Runs `body` with the keys readable. `body` is our own code, and must not panic.
    #[inline(always)]
    pub fn with<R>(&self, body: impl FnOnce(OpenKeyring<'_>) -> R) -> R {
        let run = || {
            // SAFETY: the page holds the keys, and is readable for as long as `body` runs.
            let keys = unsafe { &*self.area.pointer().cast() };
            body(OpenKeyring { keyring: self, keys })
        };
        if *self.key != Key::HOST {
            // SAFETY: the key is set aside, so no scope uses it.
            return unsafe { self.key.with_access(run) };
        }
        self.count_opener(1);
        let result = run();
        self.count_opener(-1);
        result
    }

    #[inline(always)]
    fn count_opener(&self, change: isize) {
        let mut openers = self.lock();
        let before = *openers;
        *openers = before.wrapping_add_signed(change);
        let protection = match (before, *openers) {
            (0, _) => ProtFlags::READ,
            (_, 0) => ProtFlags::empty(),
            _ => return,
        };
        // SAFETY: the page is closed only when no thread has it open. No mapping is split, so the
        // call cannot fail.
        if unsafe { self.area.reprotect(protection) }.is_err() {
            std::process::abort();
        }
    }

    pub fn lock(&self) -> CheckedGuard<'_, usize> {
        self.openers.lock()
    }

    /// Closes the page if another thread had it open, and locks it again. The keys never change,
    /// so a hidden page can stay shared with the parent.
    pub fn reinit_in_child(&self) {
        self.nonces.reseed();
        *self.lock() = 0;
        let is_locked = self.with(|_| self.is_hidden || self.area.lock().is_ok());
        self.is_locked.store(is_locked, Relaxed);
    }
}

impl OpenKeyring<'_> {
    /// Encrypts in place. The tag is valid only for this address.
    #[inline]
    pub fn encrypt(&self, bytes: &mut [u8], address: usize) -> AuthTag {
        let nonce = self.keyring.nonces.next();
        self.keyring.after_cipher.run(|| self.keys.seal(nonce, &address.to_ne_bytes(), bytes))
    }

    /// Decrypts in place, or else leaves zeros.
    #[inline]
    pub fn decrypt(
        &self,
        bytes: &mut [u8],
        address: usize,
        auth: &AuthTag,
    ) -> Result<(), VaultError> {
        self.keyring.after_cipher.run(|| self.keys.open(auth, &address.to_ne_bytes(), bytes))
    }

    /// A tag for bytes that stay readable. Their address is bound in through the nonce.
    pub fn authenticate(&self, bytes: &[u8]) -> AuthTag {
        let nonce = self.keyring.nonces.next();
        let auth = self.keyring.after_cipher.run(|| self.keys.seal(nonce, bytes, &mut []));
        auth.xor_address(bytes)
    }

    pub fn verify(&self, bytes: &[u8], auth: &AuthTag) -> Result<(), VaultError> {
        let auth = auth.xor_address(bytes);
        self.keyring.after_cipher.run(|| self.keys.open(&auth, bytes, &mut []))
    }

    #[inline]
    pub fn mac(&self, words: [u64; 3]) -> u64 {
        self.keyring.after_mac.run(|| self.keys.mac(words))
    }

    /// Compares inside the scrubbed region, since a leak of the correct MAC would allow a forgery.
    #[inline(always)]
    pub fn has_mac(&self, words: [u64; 3], mac: u64) -> bool {
        self.keyring.after_mac.run(|| self.keys.mac(words) == mac)
    }
}

impl AuthTag {
    fn xor_address(mut self, bytes: &[u8]) -> Self {
        let address = bytes.as_ptr().addr().to_ne_bytes();
        self.nonce.iter_mut().zip(address).for_each(|(byte, mask)| *byte ^= mask);
        self
    }
}

impl Keys {
    #[inline(never)]
    fn seal(&self, nonce: Nonce, plain: &[u8], secret: &mut [u8]) -> AuthTag {
        let unique = aead::Nonce::assume_unique_for_key(nonce);
        let tag = self.cipher.seal_in_place_separate_tag(unique, Aad::from(plain), secret);
        let tag = tag.ok().and_then(|tag| tag.as_ref().try_into().ok());
        AuthTag { nonce, tag: tag.expect("a vault is far below the cipher's limit") }
    }

    #[inline(never)]
    fn open(&self, auth: &AuthTag, plain: &[u8], secret: &mut [u8]) -> Result<(), VaultError> {
        let (nonce, tag) = (aead::Nonce::assume_unique_for_key(auth.nonce), Tag::from(auth.tag));
        let plain = Aad::from(plain);
        let opened = self.cipher.open_in_place_separate_tag(nonce, plain, tag, secret, 0..);
        opened.map(drop).map_err(|_| VaultError::Tampered)
    }

    #[inline(never)]
    fn mac(&self, words: [u64; 3]) -> u64 {
        let mut hasher = SipHasher24::new_with_keys(self.mac[0], self.mac[1]);
        words.into_iter().for_each(|word| hasher.write_u64(word));
        hasher.finish()
    }
}

fn expand(seed: &[u8; 32]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, seed).expect("that is the key's length"))
}

/// # Safety
/// `keys` points to writable zeros.
unsafe fn make_keys(keys: *mut Keys) -> Result<(), Errno> {
    // SAFETY: the first two fields are plain bytes, and the third is written before it is read.
    unsafe {
        fill_randomly(&mut (*keys).seed)?;
        fill_randomly(bytemuck::bytes_of_mut(&mut (*keys).mac))?;
        (&raw mut (*keys).cipher).write(expand(&(*keys).seed));
        wipe((&raw mut (*keys).seed).cast(), 32);
    }
    Ok(())
}

fn sample_keys() -> Box<Keys> {
    Box::new(Keys { seed: [0; 32], mac: [0; 2], cipher: expand(&[0; 32]) })
}

/// Takes each of the cipher's code paths: for part of a block, for a few blocks and for many.
fn use_cipher_in_every_way(keys: &Keys, bytes: &mut [u8]) {
    for length in [0, 1, 16, 33, 129, 513, 4097] {
        let auth = keys.seal(Nonce::default(), &[0; 8], &mut bytes[..length]);
        let opened = keys.open(&auth, &[0; 8], &mut bytes[..length]);
        let auth = keys.seal(Nonce::default(), &bytes[..length], &mut []);
        std::hint::black_box((opened.is_ok(), keys.open(&auth, &bytes[..1], &mut []).is_ok()));
    }
}
