//! OpenSSL: assembly that is chosen by `cpuid`, and random generators that must never repeat.

use std::collections::BTreeSet;

use cofferdam::{ErrorKind, Ptr};
use testkit::input;
use testkit::library::{Library, Result};

use crate::{Twins, confined, ending};

const CRYPTO: &str = "libcrypto.so.3";
const TAG: usize = 16;

#[test]
fn computes_digests() -> Result<()> {
    let (mut crypto, data) = (Twins::open(CRYPTO)?, input::mixed());
    for name in ["MD5", "SHA1", "SHA256", "SHA512", "SHA3-256", "BLAKE2b512", "SM3"] {
        crypto.agree(name, |crypto| {
            let (name, from) = (crypto.put_text(name)?, crypto.put(&data)?);
            let (to, written) = (crypto.alloc(64)?, crypto.alloc(8)?);
            let digest = |length| {
                crypto.expect(1, "EVP_Q_digest", &[0, name, 0, from + 1, length, to, written])?;
                crypto.read(to, crypto.read_word(written)?)
            };
            [0, 1, 55, 64, 129, 1000, 300_001].into_iter().map(digest).collect::<Result<Vec<_>>>()
        })?;
    }
    Ok(())
}

/// Seals `data` and appends the tag, or opens what was sealed. A wrong tag gives nothing.
fn aead(
    crypto: &mut Library,
    cipher: &'static str,
    seal: bool,
    data: &[u8],
) -> Result<Option<Vec<u8>>> {
    const GET_TAG: u64 = 0x10;
    const SET_TAG: u64 = 0x11;
    let length = (data.len() - if seal { 0 } else { TAG }) as u64;
    let secret = crypto.put(&input::Random::new(6).bytes(64))?;
    let (from, to, written) =
        (crypto.put(data)?, crypto.alloc(data.len() + TAG)?, crypto.alloc(4)?);
    let (context, cipher) =
        (crypto.create("EVP_CIPHER_CTX_new", &[])?, crypto.create(cipher, &[])?);
    crypto.expect(
        1,
        "EVP_CipherInit_ex",
        &[context, cipher, 0, secret, secret + 32, seal.into()],
    )?;
    crypto.expect(1, "EVP_CipherUpdate", &[context, 0, written, secret + 44, 13])?;
    crypto.expect(1, "EVP_CipherUpdate", &[context, to, written, from, length])?;
    if seal {
        crypto.expect(1, "EVP_CipherFinal_ex", &[context, to + length, written])?;
        crypto.expect(1, "EVP_CIPHER_CTX_ctrl", &[context, GET_TAG, TAG as u64, to + length])?;
        return crypto.read(to, length + TAG as u64).map(Some);
    }
    crypto.expect(1, "EVP_CIPHER_CTX_ctrl", &[context, SET_TAG, TAG as u64, from + length])?;
    let is_genuine = crypto.status("EVP_CipherFinal_ex", &[context, to + length, written])? == 1;
    is_genuine.then(|| crypto.read(to, length)).transpose()
}

#[test]
fn seals_and_opens() -> Result<()> {
    let (mut crypto, data) = (Twins::open(CRYPTO)?, input::mixed());
    for cipher in ["EVP_aes_128_gcm", "EVP_aes_256_gcm", "EVP_chacha20_poly1305"] {
        for data in [1, 16, 97, 513, 200_003].map(|length| &data[..length]) {
            let case = (cipher, data.len());
            let mut sealed = crypto.agree(case, |c| aead(c, cipher, true, data))?.unwrap();
            assert!(crypto.agree(case, |c| aead(c, cipher, false, &sealed))?.unwrap() == data);
            sealed[0] ^= 1;
            assert_eq!(crypto.agree(case, |c| aead(c, cipher, false, &sealed))?, None);
        }
    }
    Ok(())
}

/// Makes a private key, as DER. `parameter` is a size, or the address of a curve's name.
fn generate(crypto: &mut Library, algorithm: &str, parameter: u64) -> Result<Vec<u8>> {
    let (algorithm, der) = (crypto.put_text(algorithm)?, crypto.alloc(8)?);
    let key = crypto.create("EVP_PKEY_Q_keygen", &[0, 0, algorithm, parameter])?;
    let length = crypto.status("i2d_PrivateKey", &[key, der])?;
    crypto.read(crypto.read_word(der)?, length.try_into()?)
}

/// A context that signs or verifies with `key` and its default digest.
fn signer(crypto: &mut Library, start: &'static str, key: &[u8]) -> Result<u64> {
    let der = crypto.put(key)?;
    let cursor = crypto.put(&der.to_le_bytes())?;
    let key = crypto.create("d2i_AutoPrivateKey", &[0, cursor, key.len() as u64])?;
    let context = crypto.create("EVP_MD_CTX_new", &[])?;
    crypto.expect(1, start, &[context, 0, 0, 0, key]).and(Ok(context))
}

fn sign(crypto: &mut Library, key: &[u8], text: &[u8]) -> Result<Vec<u8>> {
    let context = signer(crypto, "EVP_DigestSignInit", key)?;
    let (from, to, length) =
        (crypto.put(text)?, crypto.alloc(512)?, crypto.put(&512u64.to_le_bytes())?);
    crypto.expect(1, "EVP_DigestSign", &[context, to, length, from, text.len() as u64])?;
    crypto.read(to, crypto.read_word(length)?)
}

fn verify(crypto: &mut Library, key: &[u8], text: &[u8], signature: &[u8]) -> Result<bool> {
    let context = signer(crypto, "EVP_DigestVerifyInit", key)?;
    let (at, from) = (crypto.put(signature)?, crypto.put(text)?);
    let args = [context, at, signature.len() as u64, from, text.len() as u64];
    Ok(crypto.status("EVP_DigestVerify", &args)? == 1)
}

#[test]
fn makes_keys_and_signs() -> Result<()> {
    let mut crypto = Twins::open(CRYPTO)?;
    let curve = crypto.confined.put_text("P-256")?;
    for (algorithm, parameter) in [("RSA", 2048), ("ED25519", 0), ("EC", curve)] {
        let key = generate(&mut crypto.confined, algorithm, parameter)?;
        let ours = sign(&mut crypto.confined, &key, b"text")?;
        let native = sign(&mut crypto.native, &key, b"text")?;
        // Only ECDSA draws a random number.
        assert_eq!(ours == native, algorithm != "EC");
        for signature in [ours, native] {
            assert!(crypto.agree(algorithm, |c| verify(c, &key, b"text", &signature))?);
            assert!(!crypto.agree(algorithm, |c| verify(c, &key, b"test", &signature))?);
        }
    }
    Ok(())
}

/// Everything that has been drawn so far.
#[derive(Default)]
struct Draws(BTreeSet<Vec<u8>>);

impl Draws {
    #[track_caller]
    fn are_new(&mut self, crypto: &mut Library) {
        for generator in ["RAND_bytes", "RAND_priv_bytes"] {
            let buffer = crypto.alloc(16).unwrap();
            crypto.expect(1, generator, &[buffer, 16]).unwrap();
            assert!(self.0.insert(crypto.read(buffer, 16).unwrap()), "{generator} repeated itself");
        }
    }
}

#[test]
fn random_bytes_never_repeat_across_clones_and_rollbacks() -> Result<()> {
    let (mut crypto, mut draws) = (confined(CRYPTO)?, Draws::default());
    // The first checkpoint holds no generator, and the later ones hold one that is seeded.
    for _ in 0..3 {
        let checkpoint = crypto.domain().checkpoint()?;
        for _ in 0..4 {
            for mut clone in crypto.clones(&checkpoint, 1) {
                draws.are_new(&mut clone);
                clone.domain().rollback()?;
                draws.are_new(&mut clone);
            }

            draws.are_new(&mut crypto);
            assert_eq!(ending(crypto.call("RAND_bytes", &[8, 16])), ErrorKind::BadWrite);
        }
        draws.are_new(&mut crypto);
    }
    Ok(())
}

#[test]
fn random_bytes_never_repeat_in_a_transient_domain() -> Result<()> {
    let crypto = cofferdam::Image::open_with(
        CRYPTO,
        &testkit::policy().preset(cofferdam::Preset::Certificates),
    )?;
    let draw = crypto.function::<fn(Ptr<[u8; 16]>, i32) -> i32>("RAND_bytes")?;
    let mut domain = crypto.spawn()?;
    let buffer = domain.alloc(1)?;
    assert_eq!(domain.call(&draw, (buffer, 16))?, 1);
    domain.checkpoint()?;
    domain.set_transient(true);

    let mut seen = BTreeSet::from([domain.read(buffer)?]);
    for _ in 0..200 {
        assert_eq!(domain.call(&draw, (buffer, 16))?, 1);
        assert!(seen.insert(domain.read(buffer)?));
    }
    Ok(())
}
