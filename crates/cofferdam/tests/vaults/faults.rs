//! Touching a closed vault stops the process, with its name.

use cofferdam::{Technique, Vault};
use testkit::child;
use testkit::vaults::*;

fn read(address: usize) {
    // SAFETY: none. It plays a stray read.
    unsafe { (address as *const u8).read_volatile() };
}

#[test]
fn a_stray_access_names_the_vault() {
    child::passes(|| {
        for technique in faulting_techniques() {
            let says = |what: &str, body: &dyn Fn()| {
                let words = last_words(body);
                let expected = format!("cofferdam: the vault \"test of {technique}\" was {what}");
                assert!(words.starts_with(&expected) && words.lines().count() == 1, "{words}");
            };
            let _neighbours = [(); 3].map(|()| Vault::new("neighbour", 32).unwrap());
            let vault = numbered(&using(technique), 7);
            let table = numbered(&using(technique).integrity_only(), 7);
            let at = address(&vault);
            says("touched while closed", &|| read(at));
            says("touched while closed", &|| _ = (get(&vault), read(at)));
            says("touched while closed", &|| _ = (get(&vault), poke(at, 1)));
            says("touched while closed, or written", &|| vault.read(|_| poke(at, 1)).unwrap());
            says("written while not open", &|| poke(address(&table), 1));
            says("overrun", &|| table.with_raw(true, || poke(address(&table) + 32, 1)).unwrap());
        }
    });
}

#[test]
fn guard_pages_stop_an_overrun_in_either_direction() {
    child::passes(|| {
        let page = rustix::param::page_size();
        for technique in techniques() {
            let vault = using(technique).bytes(page).unwrap();
            for at in [address(&vault) - 1, address(&vault) + page] {
                let words = last_words(|| vault.read(|_| read(at)).unwrap());
                assert!(words.contains(&format!("{technique}\" was overrun")), "{words}");
            }
        }
    });
}

#[test]
fn a_name_cannot_forge_a_line_of_the_log() {
    child::passes(|| {
        let vault = Vault::new("a\nb\x1b[2J", 1).unwrap();
        assert!(last_words(|| read(address(&vault))).contains(r#""a\nb\u{1b}[2J""#));
    });
}

#[test]
fn an_earlier_handler_gets_other_faults_and_cannot_swallow_a_vaults() {
    extern "C" fn survive(_: i32) {
        child::exit(child::PASSED);
    }
    child::passes(|| {
        // SAFETY: the handler is async-signal-safe.
        unsafe { libc::signal(libc::SIGSEGV, survive as *const () as usize) };
        let vault = numbered(&using(Technique::Pages), 7);
        assert!(last_words(|| read(address(&vault))).contains("test of pages"));
        child::passes_in_fork(|| {
            read(8);
            unreachable!()
        });
    });
}
