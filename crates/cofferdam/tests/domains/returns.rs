//! Checked return addresses.

use std::path::PathBuf;
use std::sync::LazyLock;

use cofferdam::{Engine, ErrorKind, Function, Image, Policy, Ptr};
use testkit::{fails, guest_library, policy};

use crate::support::Guest;

static FILE: LazyLock<PathBuf> = LazyLock::new(|| {
    let flags =
        ["-fno-stack-protector", "-U_FORTIFY_SOURCE", "-fno-omit-frame-pointer", "-pthread"];
    guest_library("domains/returns.cpp", &flags)
});
static CHECKED: LazyLock<Image> = LazyLock::new(|| checked(&FILE));

fn checked(library: &PathBuf) -> Image {
    Image::open_with(library, &Policy::new().check_return_addresses()).unwrap()
}

#[test]
fn a_changed_return_address_is_a_fault_and_would_otherwise_be_followed() {
    let mut unchecked = Guest::of(&Image::open_with(&*FILE, &policy()).unwrap());
    let mut guest = Guest::of(&CHECKED);
    for name in ["overflow_a_buffer", "skip_a_caller", "change_it_after_longjmp"] {
        fails(unchecked.attempt::<fn()>(name, ()), ErrorKind::Exited, "42");
        fails(
            guest.attempt::<fn()>(name, ()),
            ErrorKind::StackSmashed,
            "return address was changed",
        );
    }
    let callback = guest.domain.callback::<fn()>(|_, ()| Ok(())).unwrap();
    let outcome = guest.attempt::<fn(Function<fn()>)>("change_it_before_a_callback", (callback,));
    fails(outcome, ErrorKind::StackSmashed, "return address was changed");
}

#[test]
fn jumps_exceptions_signals_and_coroutines_still_work() {
    let mut guest = Guest::of(&CHECKED);
    let names = ["jump_far", "throw_far", "recurse_deeply", "handle_signals", "switch_contexts"];
    for name in [names, names].concat() {
        assert_eq!(guest.run::<fn() -> i64>(name, ()), 7, "{name}");
    }
}

#[test]
fn calls_made_before_a_checkpoint_are_checked_after_it() {
    let mut guest = Guest::of(&CHECKED);
    guest.run::<fn()>("start_sleeper", ());
    let domain = guest.domain.checkpoint().unwrap().spawn().unwrap();
    for mut guest in [Guest { image: CHECKED.clone(), domain }, guest] {
        guest.run::<fn()>("change_the_sleepers", ());
        fails(guest.attempt::<fn() -> i64>("join_sleeper", ()), ErrorKind::StackSmashed, "changed");
        assert_eq!(guest.run::<fn() -> i64>("join_sleeper", ()), 7);
    }
}

#[test]
fn an_interpreter_that_unwinds_with_longjmp_runs() {
    type State = Ptr<u8>;
    let mut lua = Guest::of(&checked(&"liblua5.4.so.0".into()));
    let state = lua.run::<fn() -> State>("luaL_newstate", ());
    lua.run::<fn(State)>("luaL_openlibs", (state,));
    let script = "local n = 0
        for i = 1, 100 do n = n + select(2, pcall(coroutine.wrap(error), i)) end
        return n";
    let script = lua.domain.copy_in_c_string(script).unwrap();
    assert_eq!(lua.run::<fn(State, Ptr<u8>) -> i32>("luaL_loadstring", (state, script)), 0);
    lua.run::<fn(State, i32, i32, i64, i64)>("lua_callk", (state, 0, 1, 0, 0));
    assert_eq!(lua.run::<fn(State, i32, i64) -> i64>("lua_tointegerx", (state, -1, 0)), 5050);
}

#[test]
fn an_engine_that_cannot_check_refuses() {
    let policy = Policy::new().engine(Engine::Process).check_return_addresses();
    fails(Image::open_with(&*FILE, &policy), ErrorKind::Unsupported, "only the translate engine");
}
