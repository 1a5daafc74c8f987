//! Fitting the manual's pages to rustdoc, where each is a module of `cofferdam::guide`.

use std::path::PathBuf;

/// The text of `docs/PAGE.md`, in the crate that is being documented.
pub fn for_rustdoc(page: &str) -> String {
    let crate_root = std::env::var_os("CARGO_MANIFEST_DIR").expect("Cargo runs rustdoc");
    let path = PathBuf::from(crate_root).join(format!("docs/{}.md", page.replace('_', "-")));
    let text = std::fs::read_to_string(&path).expect("the manual is part of the crate");
    // Fences split the page into prose and code, by turns.
    let parts = text.split("```").enumerate().map(|(index, part)| match index % 2 {
        0 => with_rustdoc_links(part),
        _ => part.to_owned(),
    });
    parts.collect::<Vec<_>>().join("```")
}

/// Points each link to a page at its module. A link to another file becomes that file's path.
fn with_rustdoc_links(prose: &str) -> String {
    let (mut done, mut rest) = (String::new(), prose);
    while let Some((before, after)) = rest.split_once("](")
        && let Some((before, label)) = before.rsplit_once('[')
        && let Some((target, after)) = after.split_once(')')
    {
        done += before.trim_end_matches('!');
        done += &match target.split_once(".md") {
            _ if target.starts_with(['#']) || target.contains("://") => {
                format!("[{label}]({target})")
            }
            Some((page, anchor)) if !page.contains('/') => {
                format!("[{label}](crate::guide::{}{anchor})", page.replace('-', "_"))
            }
            _ => format!("{label} (in `{}`)", target.trim_start_matches("../")),
        };
        rest = after;
    }
    done + rest
}
