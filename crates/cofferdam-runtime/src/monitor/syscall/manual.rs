//! Keeps the list in docs/linux.md in step with the table.

use super::table::ROWS;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/linux.md");
const START: &str = "<!--generated-->\n";
const END: &str = "<!--end-->\n";

/// One line for each support note, with all the calls that have it.
fn list() -> String {
    let mut lines: Vec<(&str, Vec<String>)> = Vec::new();
    for (names, notes) in ROWS {
        let Some(&note) = notes.first() else { continue };
        let names = names.iter().map(|name| format!("`{}`", name.trim_start_matches("SYS_")));
        match lines.iter_mut().find(|line| line.0 == note) {
            Some(line) => line.1.extend(names),
            None => lines.push((note, names.collect())),
        }
    }
    lines.iter().map(|(note, names)| format!("- {}: {note}\n", names.join(", "))).collect()
}

#[test]
fn the_manual_lists_what_the_table_does_not_offer() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (before, rest) = page.split_once(START).expect("the start of the generated list");
    let (listed, after) = rest.split_once(END).expect("the end of the generated list");
    if std::env::var_os("COFFERDAM_REGENERATE").is_some() {
        return std::fs::write(PAGE, [before, START, &list(), END, after].concat()).unwrap();
    }
    assert_eq!(
        listed,
        list(),
        "docs/linux.md is stale: run this test again with COFFERDAM_REGENERATE=1"
    );
}
