//! Named sets of files that many guests need.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::{Kind, choose};

const OPENSSL: [&str; 3] = ["/etc/pki/tls", "/etc/ssl", "/usr/lib/ssl"];

/// Files that many guests need to read, wherever the distribution keeps them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Preset {
    /// All of `/usr`, with whatever has been installed there by hand.
    System,
    /// The machine's and the user's own fonts, and their settings.
    Fonts,
    /// The hosts file and the resolver's settings. Asking a name server also needs the network.
    Dns,
    /// The trusted certificates and OpenSSL's settings, but no private key.
    Certificates,
    /// The names of all users and groups.
    Users,
}

impl Preset {
    /// Every preset.
    pub const ALL: &[Self] =
        &[Self::System, Self::Fonts, Self::Dns, Self::Certificates, Self::Users];

    /// What policy files and the command line call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Fonts => "fonts",
            Self::Dns => "dns",
            Self::Certificates => "certificates",
            Self::Users => "users",
        }
    }

    /// The files and directories that the preset grants. Not every machine has them all.
    pub fn paths(self) -> impl Iterator<Item = PathBuf> {
        let paths: &[&str] = match self {
            Self::System => &["/usr", "/bin", "/sbin", "/lib", "/lib64"],
            Self::Fonts => &[
                "/etc/fonts",
                "/usr/share/fontconfig",
                "~/.cache/fontconfig",
                "~/.config/fontconfig",
                "~/.fonts",
                "~/.fonts.conf",
                "~/.local/share/fonts",
            ],
            Self::Dns => &[
                "/etc/gai.conf",
                "/etc/host.conf",
                "/etc/hosts",
                "/etc/networks",
                "/etc/protocols",
                "/etc/resolv.conf",
                "/etc/services",
            ],
            Self::Certificates => &[
                "/etc/ca-certificates",
                "/etc/crypto-policies",
                "/etc/gnutls/config",
                "/etc/pki/ca-trust",
                "/etc/pki/tls/cert.pem",
                "/etc/pki/tls/certs",
                "/etc/ssl/cert.pem",
                "/etc/ssl/certs",
                "/usr/local/share/ca-certificates",
                "/usr/share/ca-certificates",
                "/usr/share/crypto-policies",
            ],
            Self::Users => &["/etc/group", "/etc/passwd"],
        };
        let paths = paths.iter().filter_map(|path| match path.strip_prefix("~/") {
            Some(rest) => Some(std::env::home_dir()?.join(rest)),
            None => Some(path.into()),
        });
        // OpenSSL's settings may include each other. Their directories hold private keys too.
        let directories = OPENSSL.iter().filter(move |_| self == Self::Certificates);
        let files = directories.flat_map(std::fs::read_dir).flatten().flatten().map(|it| it.path());
        paths.chain(files.filter(|path| path.extension().is_some_and(|it| it == "cnf")))
    }

    /// The preset to suggest for a refused path. All of `/usr` is too much to suggest for one file.
    pub fn covering(path: &Path) -> Option<Self> {
        let mut narrow = Self::ALL.iter().copied().filter(|&preset| preset != Self::System);
        narrow.find(|preset| preset.paths().any(|granted| path.starts_with(granted)))
    }
}

impl fmt::Display for Preset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Preset {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        choose(name, &Kind::Presets.choices()).map(|index| Self::ALL[index])
    }
}
