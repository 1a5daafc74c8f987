use cofferdam_macros::sandbox;

#[sandbox]
fn pointer(_data: *const u8, _length: usize) {}

#[sandbox]
fn pointer_inside() -> Option<*mut u8> {
    None
}

#[sandbox]
fn generic<T>(_: T) {}

#[sandbox]
fn anonymous(_: impl AsRef<[u8]>) {}

#[sandbox]
fn callback(_: &dyn Fn(u8)) {}

#[sandbox]
fn borrowed(text: &str) -> &str {
    text
}

#[sandbox]
fn lasting(_: &'static str) {}

#[sandbox]
fn endless() -> ! {
    loop {}
}

#[sandbox]
const fn constant() {}

#[sandbox]
fn conditional(#[cfg(unix)] _: u8) {}

#[sandbox]
struct Decoder;

impl Decoder {
    #[sandbox]
    fn method(&self) {}

    #[sandbox]
    fn new() -> Self {
        Decoder
    }
}

#[sandbox]
fn seeks(_: impl std::io::Read + std::io::Seek) {}

#[sandbox]
async fn waits(_: impl std::io::Write) {}

#[sandbox]
impl Decoder {
    fn version() -> u32 {
        1
    }
}

#[sandbox]
impl Decoder {
    fn unmade(&self) {}
}

#[sandbox(instances = 2)]
impl Decoder {}

#[sandbox]
impl Drop for Decoder {
    fn drop(&mut self) {}
}

fn main() {}
