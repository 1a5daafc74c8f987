use super::*;

fn loaded_c_library() -> PathBuf {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.split_whitespace().find(|word| word.ends_with("/libc.so.6")).unwrap().into()
}

#[test]
fn the_loader_finds_libraries_and_nothing_else() {
    let (tree, library) = (Tree::new(), loaded_c_library());
    let mut guest = Guest::new(Policy::new());
    guest.in_loader = true;
    assert!(guest.contents(&library).unwrap().starts_with("\x7fELF"));
    assert!(guest.stat(tree.at("secret")).is_ok());
    assert_eq!(guest.stat(tree.at("secret/file")).err(), Some(Errno::NOENT));
    assert_eq!(guest.call(SYS_access, &[&"/etc/ld.so.preload", &R_OK]), Err(Errno::NOENT));
    for path in ["none", "secret", "secret/file"] {
        assert_eq!(guest.open(tree.at(path), O_RDONLY), Err(Errno::NOENT));
        assert_eq!(guest.open(tree.at(path), O_PATH), Err(Errno::NOENT));
    }
    let rejected: Vec<_> = guest.record.rejected().iter().map(|(path, _)| path.clone()).collect();
    assert_eq!(rejected, [tree.at("secret"), tree.at("secret/file")]);
    assert_eq!(guest.record.refusals(), []);
    assert_eq!(guest.open(tree.at("secret/file"), O_RDWR), Err(Errno::NOENT));

    let mut guest = Guest::new(Policy::new().hide("/"));
    assert_eq!(guest.open(&library, O_RDONLY), Err(Errno::NOENT));
    guest.in_loader = true;
    assert!(guest.open(&library, O_RDONLY).is_ok());
}

#[test]
fn a_program_can_read_itself() {
    let tree = Tree::new();
    let program = tree.at("secret/file");
    let mut guest = Guest::with(Files::new(&Policy::new(), Role::Program, Some(&program)).unwrap());
    assert_eq!(guest.read_link("/proc/self/exe").unwrap(), program);
    assert_eq!(guest.contents("/proc/self/exe").unwrap(), "secret");
    assert_eq!(guest.contents(&program).unwrap(), "secret");
    assert_eq!(guest.open(&program, O_WRONLY), Err(Errno::ACCESS));
}
