//! Vaults that can be run and not read.

use cofferdam::ErrorKind::{InvalidInput, Unsupported};
use cofferdam::{Technique, Vault};
use testkit::vaults::*;
use testkit::{child, fails, needs};

/// Makes the vault a function that returns `number`.
fn compile(vault: &mut Vault, number: u8) {
    vault.write(|code| code[..6].copy_from_slice(&[0xb8, number, 0, 0, 0, 0xc3])).unwrap();
}

fn run(vault: &Vault) -> i32 {
    // SAFETY: `compile` has put such a function there.
    unsafe { std::mem::transmute::<usize, extern "C" fn() -> i32>(address(vault))() }
}

#[test]
fn it_runs_while_closed_and_only_a_scope_reads_it() {
    needs::keys();
    child::passes(|| {
        for number in 1..=20 {
            let mut vault = Vault::builder("code").execute_only().bytes(32).unwrap();
            assert_eq!(get(&vault), 0);
            compile(&mut vault, number);
            let (at, number) = (address(&vault), i32::from(number));
            let closed = || (run(&vault), peek(at), is_writable(at));
            assert_eq!(closed(), (number, None, false));
            assert_eq!(on_another_thread(closed, |go| go()), (number, None, false));
            assert_eq!(vault.read(|code| (code[0], run(&vault))).unwrap(), (0xb8, number));
            child::passes_in_fork(|| assert_eq!(closed(), (number, None, false)));
        }
        let mut vault = Vault::builder("code").execute_only().bytes(32).unwrap();
        compile(&mut vault, 7);
        // SAFETY: none. It plays a stray read.
        let words = last_words(|| _ = unsafe { vault.as_ptr().cast::<u8>().read_volatile() });
        assert!(words.contains("\"code\" was touched while closed"), "{words}");
        // It is never both writable and executable.
        last_words(|| _ = vault.with_raw(true, || run(&vault)));
    });
}

#[test]
fn it_is_an_error_where_it_cannot_be_had() {
    let builder = || Vault::builder("code").execute_only();
    fails(builder().integrity_only().bytes(1), InvalidInput, "execute-only");
    fails(builder().technique(Technique::Cipher).bytes(1), InvalidInput, "auto or pages");
    fails(builder().stack(64 << 10), InvalidInput, "execute-only");
    child::passes(|| {
        take_all_keys();
        fails(Vault::builder("code").execute_only().bytes(1), Unsupported, "protection key");
    });
}
