//! expat, with its handlers in the host.

use std::ffi::{CStr, c_char, c_void};
use std::sync::{Arc, Mutex};

use cofferdam::{ErrorKind, Ptr};
use testkit::input;
use testkit::library::{Library, Result};

use crate::{confined, ending, native};

const EXPAT: &str = "libexpat.so.1";

#[derive(Debug, PartialEq)]
enum Event {
    /// The element's name, then its attributes' names and values.
    Start(Vec<Vec<u8>>),
    End(Vec<u8>),
    Text(Vec<u8>),
}

/// The events, then expat's verdict and the line that it got to.
type Parsed = (Vec<Event>, i32, u64);

type Start = fn(Ptr<c_void>, Ptr<u8>, Ptr<Ptr<u8>>);

/// Feeds a document to a new parser in pieces. Returns the error code and the line.
fn feed(expat: &mut Library, text: &[u8], data: u64, handlers: [u64; 3]) -> Result<(i32, u64)> {
    let parser = expat.create("XML_ParserCreateNS", &[0, b'|'.into()])?;
    expat.call("XML_SetUserData", &[parser, data])?;
    expat.call("XML_SetElementHandler", &[parser, handlers[0], handlers[1]])?;
    expat.call("XML_SetCharacterDataHandler", &[parser, handlers[2]])?;
    for piece in text.chunks(4099).chain([&[][..]]) {
        let args = [parser, expat.put(piece)?, piece.len() as u64, piece.is_empty().into()];
        if expat.status("XML_Parse", &args)? == 0 {
            break;
        }
    }
    let code = expat.status("XML_GetErrorCode", &[parser])?;
    let line = expat.call("XML_GetCurrentLineNumber", &[parser])?;
    expat.call("XML_ParserFree", &[parser]).and(Ok((code, line)))
}

fn parse_in_domain(expat: &mut Library, text: &[u8]) -> Result<Parsed> {
    let events = Arc::new(Mutex::new(Vec::new()));
    let recorder = || {
        let events = events.clone();
        move |event| events.lock().unwrap().push(event)
    };
    let (domain, record) = (expat.domain(), recorder());
    let start = domain.callback::<Start>(move |guest, (_, name, attributes)| {
        let mut strings = vec![guest.read_c_string(name)?.into_bytes()];
        loop {
            match guest.read(attributes.add(strings.len() - 1))? {
                string if string.is_null() => break,
                string => strings.push(guest.read_c_string(string)?.into_bytes()),
            }
        }
        record(Event::Start(strings));
        Ok(())
    })?;
    let record = recorder();
    let end = domain.callback::<fn(Ptr<c_void>, Ptr<u8>)>(move |guest, (_, name)| {
        record(Event::End(guest.read_c_string(name)?.into_bytes()));
        Ok(())
    })?;
    let record = recorder();
    let characters =
        domain.callback::<fn(Ptr<c_void>, Ptr<u8>, i32)>(move |guest, (_, at, length)| {
            record(Event::Text(guest.copy_out(at, length as usize)?));
            Ok(())
        })?;
    let (code, line) =
        feed(expat, text, 0, [start.address(), end.address(), characters.address()])?;
    Ok((std::mem::take(&mut events.lock().unwrap()), code, line))
}

fn parse_natively(text: &[u8]) -> Result<Parsed> {
    extern "C" fn start(events: &mut Vec<Event>, name: *const c_char, list: *const *const c_char) {
        // SAFETY: expat ends the list with null, which is as far as it is read.
        let attributes = (0..).map(|index| unsafe { *list.add(index) });
        let strings = [name].into_iter().chain(attributes.take_while(|string| !string.is_null()));
        // SAFETY: expat passes C strings.
        let strings = strings.map(|string| unsafe { CStr::from_ptr(string) }.to_bytes().into());
        events.push(Event::Start(strings.collect()));
    }
    extern "C" fn end(events: &mut Vec<Event>, name: *const c_char) {
        // SAFETY: expat passes a C string.
        events.push(Event::End(unsafe { CStr::from_ptr(name) }.to_bytes().into()));
    }
    extern "C" fn characters(events: &mut Vec<Event>, at: *const u8, length: i32) {
        // SAFETY: expat passes that many bytes.
        events.push(Event::Text(unsafe { std::slice::from_raw_parts(at, length as usize) }.into()));
    }
    let mut events = Vec::new();
    let handlers = [start as *const (), end as *const (), characters as *const ()];
    let handlers = handlers.map(|handler| handler as u64);
    let (code, line) = feed(&mut native(EXPAT)?, text, &raw mut events as u64, handlers)?;
    Ok((events, code, line))
}

#[test]
fn reports_the_same_events_to_the_host() -> Result<()> {
    let text = input::xml();
    let (events, code, line) = parse_in_domain(&mut confined(EXPAT)?, text.as_bytes())?;
    assert!(code == 0 && events.len() > 10_000);
    assert!((events, code, line) == parse_natively(text.as_bytes())?);
    Ok(())
}

#[test]
fn stops_at_the_same_errors() -> Result<()> {
    let mut expat = confined(EXPAT)?;
    let mut codes = std::collections::BTreeSet::new();
    for copy in input::damaged(&input::xml().as_bytes()[..5000], 40) {
        let parsed = parse_in_domain(&mut expat, &copy)?;
        assert_eq!(parsed, parse_natively(&copy)?);
        codes.insert(parsed.1);
    }
    assert!(codes.len() >= 3, "{codes:?}");
    Ok(())
}

#[test]
fn parses_again_after_a_handler_fails() -> Result<()> {
    let (mut expat, text) = (confined(EXPAT)?, b"<a x='1'>text</a>");
    let refuse = expat.domain().callback::<Start>(|_, _| Err("not this element".into()))?;
    assert_eq!(ending(feed(&mut expat, text, 0, [refuse.address(), 0, 0])), ErrorKind::Callback);
    assert_eq!(parse_in_domain(&mut expat, text)?, parse_natively(text)?);
    Ok(())
}
