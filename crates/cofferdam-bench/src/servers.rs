//! Real servers, protected beside unprotected. `integrations/load.py` runs each, and its clients.

use std::process::Command;
use std::time::Duration;

use testkit::library::Result;

use crate::external::{Peer, built_by, in_repository};
use crate::measure::{Pair, Subject};
use crate::{Elsewhere, Row, Target};

pub const TARGETS: &[&str] = &["translate", "keys", "process"];

const ROUNDS: usize = 15;

macro_rules! rows {
    ($($name:literal => $scenario:literal, $metric:literal, $baseline:literal;)*) => {
        &[$(Row { name: $name, baseline: $baseline, prepare: |on| both(on, $scenario, $metric) }),*]
    };
}

pub const ROWS: &[Row] = rows! {
    "memcached" => "memcached", "wall", "unprotected";
    "memcached-cpu" => "memcached", "cpu", "unprotected";
    "memcached-two-workers" => "memcached-two", "wall", "unprotected";
    "memcached-1gib" => "memcached-memory", "wall", "unprotected";
    "memcached-with-bugs" => "memcached-bugs", "wall", "unprotected, with no attack";
    "memcached-fault" => "memcached-fault", "wall", "a quit command";
    "memcached-recovery" => "memcached-recovery", "wall", "restart, and refill of 100 MB";
    "nginx" => "nginx", "wall", "unprotected";
    "nginx-cpu" => "nginx", "cpu", "unprotected";
    "nginx-two-workers" => "nginx-two", "wall", "unprotected";
    "nginx-13-headers" => "nginx-browser", "wall", "unprotected";
    "nginx-128kib" => "nginx-large", "wall", "unprotected";
    "nginx-with-bugs" => "nginx-bugs", "wall", "unprotected, with no attack";
    "https" => "https", "wall", "unprotected";
    "https-cpu" => "https", "cpu", "unprotected";
    "ssh-agent" => "agent-ed25519", "wall", "unprotected";
    "ssh-agent-ecdsa" => "agent-ecdsa", "wall", "unprotected";
    "ssh-agent-rsa" => "agent-rsa", "wall", "unprotected";
    "httpd" => "httpd", "wall", "unprotected";
    "httpd-cpu" => "httpd", "cpu", "unprotected";
    "mbedtls" => "mbedtls", "wall", "unprotected";
    "mbedtls-cpu" => "mbedtls", "cpu", "unprotected";
    "mariadb" => "mariadb", "wall", "unprotected";
    "mariadb-8-connections" => "mariadb-8", "wall", "unprotected";
    "mariadb-128-connections" => "mariadb-128", "wall", "unprotected";
};

fn both(target: &Target, scenario: &str, metric: &str) -> Result<Pair> {
    // Domains that use keys are private, and the others want calls that cost nanoseconds.
    let (integration, left_out) = match scenario.split('-').next() {
        Some("https") => ("openssl", "translate"),
        // The agent has vaults and no domain, so translate stands for `pages`.
        Some("agent") => ("ssh-agent", "process"),
        Some("mariadb") if target.engine != "keys" => return Err(Elsewhere.into()),
        Some(name @ ("httpd" | "mbedtls")) => (name, "translate"),
        name => (name.unwrap_or_default(), "process"),
    };
    if target.engine == left_out {
        return Err(Elsewhere.into());
    }
    let script = in_repository(&format!("integrations/{integration}/run"));
    let built = built_by(Command::new(script).arg("--build").env("PROFILE", "release"))?;
    let start = |side| -> Result<Box<dyn Subject>> {
        let mut python = Command::new("python3");
        python.arg("-B").arg(in_repository("integrations/load.py")).args([scenario, metric, side]);
        let peer = Peer::start(python.arg(&built).env("COFFERDAM_ENGINE", target.engine))?;
        Ok(Box::new(Server { peer, bytes: None, shows_memory: scenario.ends_with("memory") }))
    };
    Ok(Pair::new(start("protected")?, start("unprotected")?).in_rounds(ROUNDS, 1))
}

struct Server {
    peer: Peer,
    bytes: Option<u64>,
    shows_memory: bool,
}

impl Subject for Server {
    fn time(&mut self, count: u64) -> Result<Duration> {
        let (time, bytes) = self.peer.ask(count)?;
        self.bytes = Some(bytes.parse()?);
        Ok(time)
    }

    /// The load generators check the replies, and the integrations' checks compare them.
    fn output(&mut self) -> Result<Vec<u8>> {
        Ok(b"served".into())
    }

    fn bytes(&self) -> Option<u64> {
        self.bytes.filter(|_| self.shows_memory)
    }
}
