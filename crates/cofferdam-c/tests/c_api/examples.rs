//! The programs in `examples/c`, the samples in the manual, and finding the library with CMake.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use testkit::{repository, samples, succeed};

use crate::harness::{PREFIX, build, command, workplace};

fn example(name: &str) -> PathBuf {
    repository().join("examples/c").join(name)
}

#[test]
fn the_line_server_loses_only_the_request_that_overflows() {
    let program = build(&example("line_server.c"), "cofferdam", &["-fstack-protector-all"]);
    let mut server = command(program).args(["0", "1"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut greeting = String::new();
    BufReader::new(server.stdout.take().unwrap()).read_line(&mut greeting).unwrap();
    let mut client = TcpStream::connect(greeting.trim().rsplit(' ').next().unwrap()).unwrap();
    write!(client, "add 2\n{} 1\nadd 40\n", "x".repeat(200)).unwrap();
    let replies: Vec<_> = BufReader::new(client).lines().take(3).map(Result::unwrap).collect();
    assert_eq!(replies, ["total 2", "error COFFERDAM_STACK_SMASHED", "total 42"]);
    assert!(server.wait().unwrap().success());
}

#[test]
fn nested_domains_share_a_region() {
    let said = succeed(&mut command(build(&example("nested.c"), "cofferdam-static", &[])));
    assert_eq!(said, "HELLO: 5 letters\nHELLO: the reader tried to write (COFFERDAM_BAD_WRITE)\n");
}

#[test]
fn the_shadow_stack_and_the_table_stop_a_stray_write() {
    for level in ["-O0", "-O2"] {
        let flags = [level, "-finstrument-functions", "-fno-omit-frame-pointer"];
        let program = build(&example("control_flow.c"), "cofferdam", &flags);
        for technique in ["auto", "pages", "cipher"] {
            let run = |mode| Command::new(&program).args([technique, mode]).output().unwrap();
            assert_eq!(String::from_utf8(run("honest").stdout).unwrap(), "hello\nhello again\n");
            for (mode, words) in [("return", "return address"), ("table", "handlers")] {
                let output = run(mode);
                let said = String::from_utf8_lossy(&output.stderr);
                assert!(output.status.signal().is_some() && said.contains(words), "{mode}: {said}");
                assert!(!output.stdout.ends_with(b"hijacked\n"));
            }
        }
    }
}

#[test]
fn the_samples_in_the_manual_run() {
    for page in ["c.md", "vaults.md"] {
        for sample in samples(page, "c") {
            let file = workplace(&sample).join("sample.c");
            fs::write(&file, sample).unwrap();
            succeed(&mut command(build(&file, "cofferdam", &[])));
        }
    }
}

#[test]
fn cmake_finds_both_libraries() {
    let directory = workplace(fs::read(example("CMakeLists.txt")).unwrap());
    let mut configure = Command::new("cmake");
    configure.arg("-S").arg(example("")).arg("-B").arg(&directory);
    succeed(configure.env("CMAKE_PREFIX_PATH", &*PREFIX));
    succeed(Command::new("cmake").arg("--build").arg(&directory));
    for program in ["nested", "nested_static"] {
        assert!(succeed(&mut command(directory.join(program))).starts_with("HELLO"));
    }
    assert!(succeed(&mut command(directory.join("checksum"))).starts_with("3610a686\nbad read"));
}
