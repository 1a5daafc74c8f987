//! The wrappers that `cofferdam bindgen --lang c` writes, used from C and from C++.

use std::fs;
use std::process::Command;

use cofferdam_bindgen::{Bindgen, Language};
use testkit::{repository, samples, succeed};

use crate::harness::{build, command, workplace};

#[test]
fn real_headers_compile_and_run() {
    let programs = repository().join("crates/cofferdam-bindgen/tests/programs");
    let directory = workplace("wrappers");
    let awkward = directory.join("awkward.so");
    succeed(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-o"])
            .arg(&awkward)
            .arg(programs.join("awkward.c")),
    );
    let headers = [
        ("zlib", Bindgen::new("zlib.h", "libz.so.1")),
        ("png", Bindgen::new("png.h", "libpng16.so.16")),
        ("expat", Bindgen::new("expat.h", "libexpat.so.1")),
        ("sqlite3", Bindgen::new("sqlite3.h", "libsqlite3.so.0")),
        ("awkward", Bindgen::new(programs.join("awkward.h"), awkward.to_str().unwrap())),
    ];
    let mut all_code = String::new();
    for (name, bindgen) in headers {
        let code = bindgen.generate(Language::C).unwrap().code;
        fs::write(directory.join(format!("sandboxed_{name}.h")), &code).unwrap();
        all_code += &code;
    }

    let sample = &samples("bindgen.md", "c")[0];
    let user = fs::read_to_string(programs.join("user.c")).unwrap();
    let includes = [&directory, &programs].map(|path| format!("-I{}", path.display()));
    for (name, source, expected) in [
        ("user.c", &*user, "all well\n"),
        ("user.cpp", &user, "all well\n"),
        ("sample.c", sample, ""),
    ] {
        // A program is built again only if its own text has changed.
        let file = workplace(&all_code).join(name);
        fs::write(&file, format!("{source}// {}\n", file.display())).unwrap();
        let flags = [&*includes[0], &includes[1], "-Wno-pedantic"];
        assert_eq!(succeed(&mut command(build(&file, "cofferdam", &flags))), expected, "{name}");
    }
}
