//! libxml2, which brings ICU and libstdc++ with it.

use cofferdam::ErrorKind;
use testkit::input;
use testkit::library::{Library, Place, Result};

use crate::{Twins, ending};

const LIBXML2: &str = "libxml2.so.2";
const XML_PARSE_RECOVER: u64 = 1;
const XML_PARSE_NOENT: u64 = 2;
/// No errors or warnings on standard error, and no network.
const QUIET: u64 = 32 | 64 | 2048;

fn parse(xml: &mut Library, parser: &'static str, text: &[u8], options: u64) -> Result<u64> {
    xml.call("xmlInitParser", &[])?;
    let at = xml.put(text)?;
    xml.call(parser, &[at, text.len() as u64, 0, 0, options | QUIET])
}

/// Parses a document and writes it out again, unless it is rejected.
fn rewrite(
    xml: &mut Library,
    parser: &'static str,
    text: &[u8],
    options: u64,
) -> Result<Option<String>> {
    let tree = parse(xml, parser, text, options)?;
    if tree == 0 {
        return Ok(None);
    }
    let (dump, length, encoding) = (xml.alloc(8)?, xml.alloc(4)?, xml.put_text("UTF-8")?);
    xml.call("xmlDocDumpMemoryEnc", &[tree, dump, length, encoding])?;
    xml.call("xmlFreeDoc", &[tree])?;
    let dump = xml.read(xml.read_word(dump)?, xml.read_u32(length)?.into())?;
    Ok(Some(String::from_utf8_lossy(&dump).into()))
}

#[test]
fn parses_and_writes_xml_and_html() -> Result<()> {
    let (mut xml, text) = (Twins::open(LIBXML2)?, input::xml());
    let written = xml.agree("XML", |xml| rewrite(xml, "xmlReadMemory", text.as_bytes(), 0))?;
    assert!(written == Some(text.replace("&#8364;", "€")));

    let soup = b"<title>t</title><p>one<p>two &copy; <b><i>three</b></i><table><td>x".to_vec();
    for page in input::corpus_file("html").into_iter().chain([soup]) {
        let written = xml.agree("HTML", |xml| rewrite(xml, "htmlReadMemory", &page, 0))?;
        assert!(written.unwrap().contains("</html>"));
    }
    Ok(())
}

#[test]
fn evaluates_xpath() -> Result<()> {
    let (mut xml, text) = (Twins::open(LIBXML2)?, input::xml());
    let answers = xml.agree("XPath", |xml| {
        let tree = parse(xml, "xmlReadMemory", text.as_bytes(), 0)?;
        let context = xml.create("xmlXPathNewContext", &[tree])?;
        let evaluate = |expression| {
            let expression = xml.put_text(expression)?;
            let value = xml.create("xmlXPathEvalExpression", &[expression, context])?;
            xml.text("xmlXPathCastToString", &[value])
        };
        let expressions =
            ["count(/*/*)", "sum(//*[@currency]) div 7", "normalize-space(//*[@year > 2000][3])"];
        expressions.into_iter().map(evaluate).collect::<Result<Vec<_>>>()
    })?;
    assert_eq!(answers[0], "600");
    Ok(())
}

#[test]
fn rejects_or_repairs_damaged_documents() -> Result<()> {
    let (mut xml, text) = (Twins::open(LIBXML2)?, input::xml());
    let text = text.split_inclusive("</book>").take(4).collect::<String>() + "</catalogue>";
    let mut rejected = 0;
    for (case, copy) in input::damaged(text.as_bytes(), 40).iter().enumerate() {
        xml.agree(case, |xml| rewrite(xml, "xmlReadMemory", copy, XML_PARSE_RECOVER))?;
        rejected +=
            usize::from(xml.agree(case, |xml| rewrite(xml, "xmlReadMemory", copy, 0))?.is_none());
    }
    assert!(rejected >= 10, "{rejected}");
    Ok(())
}

/// glibc's `iconv` loads a module for this encoding, with `dlopen`.
#[test]
fn converts_a_legacy_encoding() -> Result<()> {
    let text = b"<?xml version='1.0' encoding='KOI8-R'?><a>\xcd\xc9\xd2</a>";
    let mut xml = Twins::open(LIBXML2)?;
    xml.confined = Library::open(LIBXML2, Place::Domain(&testkit::policy().read("/usr/lib")))?;
    let written = xml.agree("KOI8-R", |xml| rewrite(xml, "xmlReadMemory", text, 0))?;
    assert!(written.unwrap().contains("<a>мир</a>"));
    Ok(())
}

#[test]
fn an_external_entity_needs_a_grant() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("entity");
    std::fs::write(&file, "from the file")?;
    let text = format!("<!DOCTYPE a [<!ENTITY e SYSTEM '{}'>]><a>&e;</a>", file.display());
    let is_included = |xml: &mut Library| -> Result<bool> {
        let written = rewrite(xml, "xmlReadMemory", text.as_bytes(), XML_PARSE_NOENT)?;
        Ok(written.is_some_and(|written| written.contains("from the file")))
    };
    let under = |policy| is_included(&mut Library::open(LIBXML2, Place::Domain(&policy))?);
    // The catalog is generated on each machine.
    let policy = testkit::policy().hide("/etc/xml");
    assert_eq!(ending(under(policy.clone())), ErrorKind::Refused);
    assert!(!under(policy.clone().hide(&file))?);
    assert!(under(policy.read(&file))?);
    Ok(())
}
