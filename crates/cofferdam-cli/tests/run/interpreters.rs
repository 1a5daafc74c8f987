//! Perl, Python and LuaJIT, given `/usr`.

use crate::harness::{PYTHON, Place, run};

#[track_caller]
fn agrees(interpreter: &str, script: &str) {
    let flag = if interpreter == PYTHON { "-c" } else { "-e" };
    Place::new().agrees("--read /usr --preset certificates", &[interpreter, flag, script]);
}

#[test]
fn perl_with_modules() {
    agrees(
        "perl",
        r#"use POSIX; use Digest::SHA 'sha1_hex'; use List::Util 'sum'; use Math::BigInt;
           my %count; $count{$_}++ for "the cat and the hat" =~ /(\w+)/g;
           print join ",", map("$_=$count{$_}", sort keys %count), floor(-2.5), sum(1..1e5),
               sha1_hex("x"), Math::BigInt->new(2)**200"#,
    );
}

#[test]
fn perl_with_threads_and_an_alarm() {
    agrees(
        "perl",
        r#"use threads; print $_->join for map { threads->create(sub { $_[0] ** 2 }, $_) } 1..3;
           eval { local $SIG{ALRM} = sub { die "alarm\n" }; alarm 1; 1 while 1 }; print $@"#,
    );
}

#[test]
fn python_with_extension_modules() {
    agrees(
        PYTHON,
        "
import ctypes, decimal, hashlib, json, mmap, sqlite3, zlib
print(hashlib.sha3_256(b'x').hexdigest(), hashlib.pbkdf2_hmac('sha256', b'a', b'b', 100))
decimal.getcontext().prec = 60
print(decimal.Decimal(2).sqrt(), json.dumps({'a': [1.5]}), zlib.compress(b'ab' * 99))
print(sqlite3.connect(':memory:').execute('select 6 * 7').fetchone(), len(mmap.mmap(-1, 5000)))
numbers, pointer = (ctypes.c_int * 4)(3, 1, 4, 2), ctypes.POINTER(ctypes.c_int)
compare = ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer)(lambda a, b: a[0] - b[0])
ctypes.CDLL('libc.so.6').qsort(numbers, 4, 4, compare)
print(list(numbers))",
    );
}

#[test]
fn python_with_threads_and_asyncio() {
    agrees(
        PYTHON,
        "
import asyncio, concurrent.futures, os, signal, socket
with concurrent.futures.ThreadPoolExecutor(40) as pool:
    print(sum(pool.map(lambda n: sum(range(n * 1000)), range(80))))
async def main():
    loop, signalled = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGUSR1, signalled.set)
    loop.call_later(0.01, os.kill, os.getpid(), signal.SIGUSR1)
    await signalled.wait()
    (_, writer), (reader, other) = [await asyncio.open_connection(sock=s) for s in socket.socketpair()]
    writer.write(b'x' * 1000000)
    print(len(await reader.readexactly(1000000)), await asyncio.to_thread(pow, 2, 10))
asyncio.run(main())",
    );
}

#[test]
fn python_with_signals() {
    agrees(
        PYTHON,
        "
import os, signal, threading, time
def ring(*_): raise TimeoutError
def spin():
    while True: pass
signal.signal(signal.SIGALRM, ring)
pipe, _ = os.pipe()
for wait in spin, lambda: time.sleep(1000), lambda: os.read(pipe, 1), threading.Event().wait:
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        wait()
    except TimeoutError:
        print('rang')
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
signal.raise_signal(signal.SIGUSR1)
print(signal.sigpending(), signal.sigwait([signal.SIGUSR1]))",
    );
}

#[test]
fn pythons_fault_handler_runs_before_the_report() {
    let script = "import ctypes; ctypes.string_at(8)";
    let ran = run("--read /usr", &[PYTHON, "-X", "faulthandler", "-c", script]);
    assert!(ran.stderr.starts_with("Fatal Python error: Segmentation fault"), "{ran:#?}");
    ran.fails(139, "cofferdam: ");
}

#[test]
fn python_survives_the_memory_limit() {
    let script = "try: bytearray(1 << 30)\nexcept MemoryError: print('refused')";
    run("--read /usr --memory 256M", &[PYTHON, "-c", script]).prints("refused\n");
}

#[test]
fn luajit_compiles_and_patches_traces() {
    agrees(
        "luajit",
        "local ffi, traces, sum = require 'ffi', 0, 0
         jit.attach(function(what) if what == 'stop' then traces = traces + 1 end end, 'trace')
         ffi.cdef 'double cbrt(double)'
         for round = 1, 3 do
             for i = 1, 200000 do
                 if i % 3 == 0 then sum = sum + ffi.C.cbrt(i)
                 elseif i % 1000 == 1 then sum = sum + #select(2, pcall(error, 'text'))
                 else sum = sum - bit.band(i, 7) end
             end
             jit.flush()
         end
         print(sum, (jit.status()), traces > 3)",
    );
}
