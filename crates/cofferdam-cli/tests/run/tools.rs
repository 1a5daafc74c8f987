//! The system's own tools give what they give natively.

use testkit::needs;

use crate::harness::Place;

fn sample() -> Place {
    let line = |n: u32| format!("{} word{} {n}\n", n.wrapping_mul(2_654_435_761) % 1000, n % 7);
    let text: String = (0..5000).map(line).collect();
    Place::new().file("text", text).file("a", "1 x\n2 y\n").file("tree/b", "1 z\n3 w\n")
}

/// Each command's words are split at spaces.
fn all_agree(commands: &[&str]) {
    let place = sample();
    for command in commands {
        place.agrees("--read . --read /etc --read /usr", &command.split(' ').collect::<Vec<_>>());
    }
}

/// Runs the commands both ways, each in a copy of the sample, and compares what is left.
fn leave_the_same_files(commands: &[&str]) {
    let (native, confined) = (sample(), sample());
    for command in commands {
        let command: Vec<_> = command.split(' ').collect();
        let expected = native.native(&command);
        assert_eq!(expected.status, 0, "{expected:#?}");
        assert_eq!(confined.run("--write . --read /etc", &command), expected, "{command:?}");
    }
    let list = "find . -printf '%p %M %n %l\\n' -type f -exec cksum {} + | sort";
    confined.native(&["sh", "-c", list]).prints(&native.native(&["sh", "-c", list]).stdout);
}

#[test]
fn coreutils_on_text() {
    all_agree(&[
        "cat -n text",
        "tac text",
        "sort -k2,2 -k1n text",
        "uniq -c -w1 text",
        "cut -c2-5 text",
        "tail -n3 text",
        "wc text",
        "join a tree/b",
        "paste a tree/b",
        "od -tx2 a",
        "fmt -w40 text",
        "shuf --random-source=text -i1-50",
    ]);
}

#[test]
fn coreutils_on_numbers() {
    all_agree(&[
        "base64 text",
        "b2sum text",
        "cksum text",
        "md5sum text",
        "sha512sum text",
        "factor 18446744073709551617",
        "expr 99999999999999999999 * 7",
        "seq -f%.18Lg 0.1 0.7 9",
        "printf %a,%e 0.1 1e300",
        "numfmt --to=iec 123456789",
        "date -u -d@1000000000",
    ]);
}

#[test]
fn coreutils_on_the_system() {
    all_agree(&[
        "ls -lRi --time-style=full-iso",
        "stat -c%n,%s,%U,%a,%Y text tree",
        "du -ab tree",
        "realpath tree/../a",
        "pwd",
        "id -un",
        "uname -smr",
        "dd if=text bs=7 skip=3 count=5 status=none",
    ]);
}

#[test]
fn coreutils_that_change_files() {
    leave_the_same_files(&[
        "mkdir -p new/deep",
        "cp -a tree text new/deep",
        "mv a new/moved",
        "ln new/moved hard",
        "ln -s new/deep soft",
        "chmod -R go-rx new",
        "install -m750 text installed",
        "truncate -s100000 hard",
        "split -n3 text part",
        "sort -S16k -T. -o sorted text",
        "touch -d@1000000000 touched",
        "rm -r tree",
    ]);
}

#[test]
fn mkfifo() {
    // An emulator's shared folders cannot hold a FIFO.
    needs::real_machine();
    leave_the_same_files(&["mkfifo fifo"]);
}

#[test]
fn searchers_and_editors() {
    all_agree(&[
        "grep -rnE ^9[0-4]+.word[35] .",
        r"grep -cP (\d)\1.word text",
        r"sed -E s/(w)ord([0-3])/\2\U\1/ text",
        "awk {s[$2]+=sqrt($1)}END{print(s[\"word3\"])} text",
        "find . -type f -size -2",
        "diff -s text text",
    ]);
}

#[test]
fn compressors_and_archivers() {
    all_agree(&["gzip -9c text", "xz -c -T2 --block-size=16k text", "tar c --sort=name tree text"]);
    leave_the_same_files(&[
        "gzip -n text",
        "gzip -dk text.gz",
        "xz text",
        "xz -d text.xz",
        "tar cf archive --sort=name --mtime=@0 tree text",
        "tar xf archive -C tree",
        "sed -i s/word/term/ text",
    ]);
}

#[test]
fn sqlite_with_a_database_on_disk() {
    let sql = "pragma journal_mode = wal; create table t(n primary key, square);
               insert into t select value, value * value from generate_series(1, 5000);
               delete from t where n % 3 = 0; vacuum; select sum(square) from t;";
    let (native, confined) = (Place::new(), Place::new());
    let command = ["sqlite3", "-init", "/dev/null", "db", sql];
    assert_eq!(confined.run("--write . --read /etc", &command), native.native(&command));
    let check = "pragma integrity_check; select count(*) from t";
    confined.native(&["sqlite3", "db", check]).prints("ok\n3334\n");
}
