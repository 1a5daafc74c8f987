//! OpenSSL keeps an AES-256-GCM key and an Ed25519 key in a private domain. An untrusted domain uses
//! both through callbacks and a shared Region, and neither it nor the host can read them.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use cofferdam::{Access, Domain, ErrorKind, Function, Image, Policy, Ptr, Region, Result};

type Object = Ptr<c_void>;
type Bytes = Ptr<u8>;

/// Where things are in the Region. The message comes last, and is encrypted in place.
const NONCE: usize = 0;
const TAG: usize = 16;
const SIGNATURE: usize = 32;
const LENGTH: usize = 96;
const MESSAGE: usize = 128;
const MAX_MESSAGE: usize = 4096 - MESSAGE;

const GET_TAG: c_int = 0x10;
const SET_TAG: c_int = 0x11;
const ED25519: c_int = 1087;

/// The private domain, with pointers that only it can follow.
struct Keeper {
    domain: Domain,
    shared: Bytes,
    cipher_key: Bytes,
    signing_key: Object,
}

/// Calls one of OpenSSL's functions, whose parameters' types are those of the arguments.
macro_rules! openssl {
    ($domain:expr, $name:ident($($arg:expr => $type:ty),*) -> $result:ty) => {{
        let function = $domain.function::<fn($($type),*) -> $result>(stringify!($name))?;
        $domain.call(&function, ($($arg,)*))?
    }};
}

impl Keeper {
    fn new(region: &Region) -> Result<Self> {
        let policy = Policy::new().private().preset(cofferdam::Preset::Certificates);
        let mut domain = Image::open_with("libcrypto.so.3", &policy)?.spawn()?;
        domain.grant(region, Access::ReadWrite)?;
        let (cipher_key, seed) = (domain.alloc(32)?, domain.alloc(32)?);
        for secret in [cipher_key, seed] {
            assert_eq!(openssl!(domain, RAND_priv_bytes(secret => Bytes, 32 => c_int) -> c_int), 1);
        }
        let signing_key = openssl!(domain, EVP_PKEY_new_raw_private_key(
            ED25519 => c_int, Ptr::null() => Object, seed => Bytes, 32 => usize) -> Object);
        // A crash in here now costs no key.
        domain.checkpoint()?;
        Ok(Self { domain, shared: region.ptr(), cipher_key, signing_key })
    }

    /// Says whether it went well, which when decrypting means that the tag was right.
    fn cipher(&mut self, encrypts: bool, length: usize) -> Result<bool> {
        let (domain, at) = (&mut self.domain, |offset| self.shared.add(offset));
        if encrypts {
            openssl!(domain, RAND_bytes(at(NONCE) => Bytes, 12 => c_int) -> c_int);
        }
        let context = openssl!(domain, EVP_CIPHER_CTX_new() -> Object);
        let cipher = openssl!(domain, EVP_aes_256_gcm() -> Object);
        openssl!(domain, EVP_CipherInit(context => Object, cipher => Object,
            self.cipher_key => Bytes, at(NONCE) => Bytes, encrypts.into() => c_int) -> c_int);
        openssl!(domain, EVP_CipherUpdate(context => Object, at(MESSAGE) => Bytes, at(LENGTH) => Bytes,
            at(MESSAGE) => Bytes, length as c_int => c_int) -> c_int);
        let tag = |domain: &mut Domain, action| -> Result<c_int> {
            Ok(openssl!(domain, EVP_CIPHER_CTX_ctrl(
                context => Object, action => c_int, 16 => c_int, at(TAG) => Bytes) -> c_int))
        };
        let is_ready = encrypts || tag(domain, SET_TAG)? == 1;
        let finished = openssl!(domain, EVP_CipherFinal(
            context => Object, at(MESSAGE) => Bytes, at(LENGTH) => Bytes) -> c_int);
        let is_done = is_ready && finished == 1 && (!encrypts || tag(domain, GET_TAG)? == 1);
        openssl!(domain, EVP_CIPHER_CTX_free(context => Object) -> ());
        Ok(is_done)
    }

    /// Makes the message's signature, or checks it.
    fn signature(&mut self, signs: bool, length: usize) -> Result<bool> {
        let (domain, at) = (&mut self.domain, |offset| self.shared.add(offset));
        let (context, none) = (openssl!(domain, EVP_MD_CTX_new() -> Object), Ptr::null());
        let name = if signs { "EVP_DigestSignInit" } else { "EVP_DigestVerifyInit" };
        let start = domain.function::<fn(Object, Object, Object, Object, Object) -> c_int>(name)?;
        domain.call(&start, (context, none, none, none, self.signing_key))?;
        domain.write(at(LENGTH).cast(), &64usize)?;
        let outcome = match signs {
            true => openssl!(domain, EVP_DigestSign(context => Object, at(SIGNATURE) => Bytes,
                at(LENGTH) => Bytes, at(MESSAGE) => Bytes, length => usize) -> c_int),
            false => openssl!(domain, EVP_DigestVerify(context => Object, at(SIGNATURE) => Bytes,
                64 => usize, at(MESSAGE) => Bytes, length => usize) -> c_int),
        };
        openssl!(domain, EVP_MD_CTX_free(context => Object) -> ());
        Ok(outcome == 1)
    }
}

/// This runs in the untrusted domain.
extern "C" fn send(message: *mut u8, seal: extern "C" fn(usize) -> c_int) -> usize {
    let text = b"attack at dawn";
    // SAFETY: the Region has room.
    unsafe { message.copy_from(text.as_ptr(), text.len()) };
    if seal(text.len()) == 1 { text.len() } else { 0 }
}

fn main() -> Result<()> {
    let region = Region::new(MESSAGE + MAX_MESSAGE)?;
    let keeper = Arc::new(Mutex::new(Keeper::new(&region)?));

    let address = send as *const () as usize;
    let image = Image::containing(address, &Policy::new())?;
    let send = image.own_function::<fn(Bytes, Function<fn(usize) -> c_int>) -> usize>(address)?;
    let mut untrusted = image.spawn()?;
    untrusted.grant(&region, Access::ReadWrite)?;
    let shared = keeper.clone();
    let seal = untrusted.callback::<fn(usize) -> c_int>(move |_, (length,)| {
        let mut keeper = shared.lock().unwrap();
        let fits = length <= MAX_MESSAGE;
        Ok((fits && keeper.cipher(true, length)? && keeper.signature(true, length)?).into())
    })?;
    let message = region.ptr().add(MESSAGE);
    let length = untrusted.call(&send, (message, seal))?;
    let sealed = untrusted.copy_out(message, length)?;
    println!("encrypted and signed: {sealed:02x?}");
    assert!(length == 14 && sealed != b"attack at dawn");

    let keeper = &mut *keeper.lock().unwrap();
    assert!(keeper.signature(false, length)? && !keeper.signature(false, length - 1)?);
    assert!(keeper.cipher(false, length)?);
    assert_eq!(untrusted.copy_out(message, length)?, b"attack at dawn");

    let refusal = keeper.domain.copy_out(keeper.cipher_key, 32).unwrap_err();
    println!("the host asks for the key: {refusal}");
    assert_eq!(refusal.kind(), ErrorKind::BadPointer);
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
