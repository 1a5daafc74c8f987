//! A shared object for a host that knows nothing of Cofferdam.

#[unsafe(no_mangle)]
extern "C" fn divide(number: i32, by: i32) -> i32 {
    match library::divide(number, by, &mut Vec::new()) {
        Err(error) if error.kind() == cofferdam::ErrorKind::Panic => -1,
        other => other.unwrap(),
    }
}
