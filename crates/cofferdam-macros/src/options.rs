//! What is between the attribute's parentheses.

use cofferdam_options::{Kind, Spec, TABLE};
use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::meta::ParseNestedMeta;
use syn::parse::{Parse, Parser};
use syn::spanned::Spanned;
use syn::{Error, Expr, Ident, LitInt, LitStr, Result, Token, bracketed, token};

/// The attribute's own options. The option table lists those that it shares with policies.
const OWN_NAMES: &str =
    "max_reply, persistent, transient, domain, instances, init, calls and policy";
const MAX_INSTANCES: usize = 65_536;

/// What the attribute is on.
#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Function,
    Block,
    /// A function within such a block.
    Member,
}

#[derive(Default)]
pub struct Options {
    /// The name of a block's handle.
    pub handle: Option<Ident>,
    /// The fields of the run time's `Options` that differ from the default.
    fields: Vec<(Ident, TokenStream)>,
    /// The policy's options, by name. Each text has been checked, and the run time reads it again.
    settings: Vec<(&'static str, Vec<LitStr>)>,
}

impl Options {
    pub fn parse(tokens: TokenStream, target: Target) -> Result<Self> {
        let mut options = Self::default();
        let add = |meta: ParseNestedMeta<'_>| target.check(&meta).and_then(|()| options.add(&meta));
        syn::meta::parser(add).parse2(tokens)?;
        Ok(options)
    }

    /// The options of a function in this block: its own timeout, or else the block's.
    pub fn for_member(&self, own: TokenStream) -> Result<Self> {
        let mut options = Self::parse(own, Target::Member)?;
        if options.fields.is_empty() {
            options.fields.extend(self.fields.iter().find(|(name, _)| name == "timeout").cloned());
        }
        Ok(options)
    }

    /// A constant expression. `runtime` is the path of the run time's module.
    pub fn to_tokens(&self, runtime: &TokenStream) -> TokenStream {
        let fields = self.fields.iter().map(|(name, value)| quote!(#name: #value));
        let settings = self.settings.iter().map(|(name, texts)| quote!((#name, &[#(#texts),*])));
        quote!(#runtime::Options {
            #(#fields,)*
            settings: &[#(#settings),*],
            ..#runtime::Options::NONE
        })
    }

    fn add(&mut self, meta: &ParseNestedMeta<'_>) -> Result<()> {
        let name = meta.path.require_ident()?;
        let some = |value: TokenStream| quote!(::core::option::Option::Some(#value));
        let (mut field, text) = (name.clone(), name.to_string());
        let repeated = || Error::new(name.span(), "this has been set already: keep only one");
        let value = match text.as_str() {
            // Functions that share a policy each have their own deadline.
            "timeout" => {
                let nanoseconds =
                    quantity(meta, "\"2s\"", cofferdam_options::quantity::time)?.as_nanos() as u64;
                some(quote!(::core::time::Duration::from_nanos(#nanoseconds)))
            }
            "max_reply" => {
                let bytes = quantity(meta, "\"256M\"", cofferdam_options::quantity::size)?;
                some(quote!(#bytes))
            }
            "persistent" | "transient" => {
                if !meta.input.is_empty() && !meta.input.peek(Token![,]) {
                    return Err(
                        meta.error("this takes no value: write `persistent` or `transient`")
                    );
                }
                field = Ident::new("persistent", name.span());
                let is_persistent = text == "persistent";
                some(quote!(#is_persistent))
            }
            "handle" => {
                let earlier = self.handle.replace(value(meta, "SafeDecoder")?);
                return earlier.map_or(Ok(()), |_| Err(repeated()));
            }
            "domain" => some(domain(&value(meta, "\"decoder\"")?)?),
            "instances" => some(instances(&value(meta, "4")?)?),
            "calls" => {
                let names = strings(meta, "[\"lookup\", \"database\"]")?;
                quote!(&[#(#names),*])
            }
            "init" => {
                let init = function(meta)?;
                let call = quote_spanned!(init.span()=> ::cofferdam::sandbox::__private::initialise(#init));
                some(quote!(|| #call))
            }
            "policy" => some(function(meta)?),
            _ => {
                let spec = Spec::named(&text).filter(|spec| spec.in_attribute);
                let spec = spec.ok_or_else(|| unknown(meta))?;
                let texts = setting(meta, spec.kind)?;
                if self.settings.iter().any(|(other, _)| *other == spec.name) {
                    return Err(repeated());
                }
                self.settings.push((spec.name, texts));
                return Ok(());
            }
        };
        if self.fields.iter().any(|(other, _)| *other == field) {
            return Err(repeated());
        }
        self.fields.push((Ident::new(&field.to_string(), Span::call_site()), value));
        Ok(())
    }
}

impl Target {
    fn check(self, meta: &ParseNestedMeta<'_>) -> Result<()> {
        let why = match (self, meta.path.require_ident()?.to_string().as_str()) {
            (Self::Function, "handle") => "only an `impl` block has a handle: remove this",
            (Self::Block, "persistent" | "transient" | "domain" | "instances") => {
                "each object keeps its state in a domain of its own: remove this"
            }
            (Self::Member, name) if name != "timeout" => {
                "a method has only its own `timeout`: put this on the `impl` block"
            }
            _ => return Ok(()),
        };
        Err(meta.error(why))
    }
}

fn unknown(meta: &ParseNestedMeta<'_>) -> Error {
    let shared: Vec<_> = TABLE.iter().filter(|it| it.in_attribute).map(|it| it.name).collect();
    meta.error(format!("there is no such option: there are {}, {OWN_NAMES}", shared.join(", ")))
}

/// What follows the `=`, which should look like `example`.
fn value<T: Parse>(meta: &ParseNestedMeta<'_>, example: &str) -> Result<T> {
    meta.value().and_then(|input| input.parse()).map_err(|_| misspelled(meta, example))
}

fn misspelled(meta: &ParseNestedMeta<'_>, example: &str) -> Error {
    let path = &meta.path;
    Error::new(path.span(), format!("write it as `{} = {example}`", quote!(#path)))
}

fn quantity<T>(
    meta: &ParseNestedMeta<'_>,
    example: &str,
    read: fn(&str) -> std::result::Result<T, String>,
) -> Result<T> {
    let text: LitStr = value(meta, example)?;
    read(&text.value()).map_err(|why| Error::new(text.span(), why))
}

fn domain(name: &LitStr) -> Result<TokenStream> {
    if name.value().trim().is_empty() || name.value().contains("::") {
        return Err(Error::new(name.span(), "give the domain a plain name, such as \"decoder\""));
    }
    Ok(quote!(#name))
}

fn instances(count: &LitInt) -> Result<TokenStream> {
    match count.base10_parse::<usize>() {
        Ok(count @ 1..=MAX_INSTANCES) => Ok(quote!(#count)),
        _ => Err(Error::new(count.span(), format!("choose from 1 to {MAX_INSTANCES} instances"))),
    }
}

/// The values of one of the policy's options.
fn setting(meta: &ParseNestedMeta<'_>, kind: Kind) -> Result<Vec<LitStr>> {
    let example = match kind {
        Kind::Engine => "\"process\"",
        Kind::Presets => "[\"fonts\"]",
        Kind::Paths => "[\"/usr/share/fonts\"]",
        Kind::Directory => "\"cores\"",
        Kind::Size => "\"256M\"",
        _ => "\"..\"",
    };
    let texts = match kind {
        Kind::Count => {
            let count: LitInt = value(meta, "4")?;
            vec![LitStr::new(count.base10_digits(), count.span())]
        }
        _ if kind.is_list() => strings(meta, example)?,
        _ => vec![value(meta, example)?],
    };
    for text in &texts {
        kind.parse(text.value()).map_err(|why| match kind.choices().join(", ") {
            names if names.is_empty() => Error::new(text.span(), why),
            names => Error::new(text.span(), format!("choose one of {names}")),
        })?;
    }
    Ok(texts)
}

/// One string, or a list of them.
fn strings(meta: &ParseNestedMeta<'_>, example: &str) -> Result<Vec<LitStr>> {
    let parse = || {
        let input = meta.value()?;
        if !input.peek(token::Bracket) {
            return input.parse().map(|only| vec![only]);
        }
        let list;
        bracketed!(list in input);
        list.parse_terminated(<LitStr as Parse>::parse, Token![,]).map(Vec::from_iter)
    };
    parse().map_err(|_| misspelled(meta, example))
}

fn function(meta: &ParseNestedMeta<'_>) -> Result<TokenStream> {
    const EXAMPLE: &str = "name_of_a_function";
    match value(meta, EXAMPLE)? {
        function @ (Expr::Path(_) | Expr::Closure(_) | Expr::Group(_)) => Ok(quote!(#function)),
        _ => Err(misspelled(meta, EXAMPLE)),
    }
}
