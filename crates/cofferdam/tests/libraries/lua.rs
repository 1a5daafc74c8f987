//! Lua, whose errors and coroutines are made of `longjmp`.

use std::time::Duration;

use cofferdam::ErrorKind;
use testkit::library::{Library, Result};

use crate::{Twins, confined, ending};

const LUA: &str = "liblua5.4.so.0";
const LUA_OK: i32 = 0;
const LUA_ERRRUN: i32 = 2;
const LUA_ERRSYNTAX: i32 = 3;

fn interpreter(lua: &mut Library) -> Result<u64> {
    let state = lua.create("luaL_newstate", &[])?;
    lua.call("luaL_openlibs", &[state]).and(Ok(state))
}

/// Returns the status, and the script's result or error.
fn run(lua: &mut Library, state: u64, script: &str) -> Result<(i32, String)> {
    let script = lua.put_text(script)?;
    let status = match lua.status("luaL_loadstring", &[state, script])? {
        LUA_OK => lua.status("lua_pcallk", &[state, 0, 1, 0, 0, 0])?,
        status => status,
    };
    let text = lua.text("luaL_tolstring", &[state, 1, 0])?;
    lua.call("lua_settop", &[state, 0]).and(Ok((status, text)))
}

fn all_end_with(status: i32, scripts: &[&str]) -> Result<()> {
    let mut lua = Twins::open(LUA)?;
    for script in scripts {
        let (got, text) = lua.agree(script, |lua| {
            let state = interpreter(lua)?;
            let result = run(lua, state, script)?;
            lua.call("lua_close", &[state]).and(Ok(result))
        })?;
        assert_eq!(got, status, "{text}");
    }
    Ok(())
}

#[test]
fn runs_scripts() -> Result<()> {
    let scripts = [
        "local function fib(n) return n < 2 and n or fib(n - 1) + fib(n - 2) end return fib(24)",
        "local t = {} for i = 1, 5000 do t[i] = tostring(i * 7919 % 5003) end
         table.sort(t, function(a, b) return a > b end)
         return (table.concat(t, ' '):gsub('(%d)(%d)', '%2%1'))",
        "return ('%a %.17g %g %d'):format(math.sin(1e9), 2 ^ 0.3, math.log(7), math.mininteger // -1)",
        "local next_square = coroutine.wrap(function()
             for i = 1, math.huge do pcall(coroutine.yield, i * i) end
         end)
         local sum = 0 for _ = 1, 20000 do sum = sum + next_square() end return sum",
        "local caught = 0
         for i = 1, 20000 do caught = caught + select(2, pcall(error, { i }))[1] end return caught",
        "local freed = 0
         for _ = 1, 9000 do setmetatable({}, { __gc = function() freed = freed + 1 end }) end
         collectgarbage() return freed",
        "return os.date('!%F %T', 1e9) .. utf8.char(0x20ac) .. #('ab'):rep(1 << 22)",
    ];
    all_end_with(LUA_OK, &scripts)
}

#[test]
fn reports_errors() -> Result<()> {
    all_end_with(LUA_ERRSYNTAX, &["return 1 +", "x = 'open"])?;
    let scripts = [
        "error('on purpose')",
        "local t = nil return t.field",
        "return 1 // 0",
        "table.sort({ 3, 2, 1 }, function() error(debug.traceback('in a comparison')) end)",
        "coroutine.wrap(function() error('in a coroutine') end)()",
        "local function deep() return 1 + deep() end return deep()",
        "local function deep() return (('x'):gsub('.', deep)) end return deep()",
    ];
    all_end_with(LUA_ERRRUN, &scripts)
}

#[test]
fn returns_to_its_checkpoint_after_a_panic_an_exit_or_a_hang() -> Result<()> {
    let mut lua = confined(LUA)?;
    let state = interpreter(&mut lua)?;
    run(&mut lua, state, "answer = 42")?;
    lua.domain().checkpoint()?;
    let check = |lua: &mut Library| -> Result<()> {
        assert_eq!(run(lua, state, "answer = answer + 1 return answer")?, (LUA_OK, "43".into()));
        Ok(())
    };

    // An error outside any protected call.
    let script = lua.put_text("answer = 0 error('unprotected')")?;
    lua.expect(LUA_OK, "luaL_loadstring", &[state, script])?;
    assert_eq!(ending(lua.call("lua_callk", &[state, 0, 0, 0, 0])), ErrorKind::Abort);
    check(&mut lua)?;

    assert_eq!(ending(run(&mut lua, state, "os.exit(3)")), ErrorKind::Exited);
    check(&mut lua)?;

    lua.domain().set_timeout(Some(Duration::from_millis(50)));
    assert_eq!(ending(run(&mut lua, state, "while true do answer = {} end")), ErrorKind::Timeout);
    lua.domain().set_timeout(None);
    check(&mut lua)
}

#[test]
fn turns_the_memory_limit_into_an_error_of_its_own() -> Result<()> {
    const LUA_ERRMEM: i32 = 4;
    let mut lua = confined(LUA)?;
    lua.domain().set_memory_limit(32 << 20);
    let state = interpreter(&mut lua)?;
    let hoard = "local text = 'x' while true do text = text .. text end";
    assert_eq!(run(&mut lua, state, hoard)?, (LUA_ERRMEM, "not enough memory".into()));
    assert_eq!(run(&mut lua, state, "return 6 * 7")?, (LUA_OK, "42".into()));
    Ok(())
}
