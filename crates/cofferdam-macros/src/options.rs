//! What is between the attribute's parentheses.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::meta::ParseNestedMeta;
use syn::parse::{Parse, Parser};
use syn::spanned::Spanned;
use syn::{Error, Expr, Ident, LitInt, LitStr, Result, Token, bracketed, token};

const NAMES: &str = "timeout, memory, stack, max_reply, persistent, transient, domain, instances, \
                     init, calls, read, write, hide, presets, engine and policy";
const ENGINES: [&str; 4] = ["Auto", "Translate", "Keys", "Process"];
const PRESETS: [&str; 5] = ["System", "Fonts", "Dns", "Certificates", "Users"];
const MAX_INSTANCES: usize = 65_536;

/// The fields of the run time's `Options` that differ from the default.
#[derive(Default)]
pub struct Options(Vec<(Ident, TokenStream)>);

impl Options {
    pub fn parse(tokens: TokenStream) -> Result<Self> {
        let mut options = Self::default();
        syn::meta::parser(|meta| options.add(&meta)).parse2(tokens)?;
        Ok(options)
    }

    /// A constant expression. `runtime` is the path of the run time's module.
    pub fn to_tokens(&self, runtime: &TokenStream) -> TokenStream {
        let fields = self.0.iter().map(|(name, value)| quote!(#name: #value));
        quote!(#runtime::Options { #(#fields,)* ..#runtime::Options::NONE })
    }

    fn add(&mut self, meta: &ParseNestedMeta<'_>) -> Result<()> {
        let name = meta.path.require_ident()?;
        let some = |value: TokenStream| quote!(::core::option::Option::Some(#value));
        let (mut field, text) = (name.clone(), name.to_string());
        let value = match text.as_str() {
            "timeout" => {
                let nanoseconds =
                    quantity(meta, "\"2s\"", cofferdam_options::quantity::time)?.as_nanos() as u64;
                some(quote!(::core::time::Duration::from_nanos(#nanoseconds)))
            }
            "memory" | "stack" | "max_reply" => {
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
            "domain" => some(domain(&value(meta, "\"decoder\"")?)?),
            "instances" => some(instances(&value(meta, "4")?)?),
            "engine" => {
                let engine = variant(&value(meta, "\"process\"")?, &ENGINES)?;
                some(quote!(::cofferdam::Engine::#engine))
            }
            "presets" => {
                let names = strings(meta, "[\"fonts\"]")?;
                let presets = names.iter().map(|name| variant(name, &PRESETS));
                let presets = presets.collect::<Result<Vec<_>>>()?;
                quote!(&[#(::cofferdam::Preset::#presets),*])
            }
            "calls" => {
                let names = strings(meta, "[\"lookup\", \"database\"]")?;
                quote!(&[#(#names),*])
            }
            "read" | "write" | "hide" => {
                let paths = strings(meta, "[\"/usr/share/fonts\"]")?;
                quote!(&[#(#paths),*])
            }
            "init" => {
                let init = function(meta)?;
                let call = quote_spanned!(init.span()=> ::cofferdam::sandbox::__private::initialise(#init));
                some(quote!(|| #call))
            }
            "policy" => some(function(meta)?),
            _ => return Err(meta.error(format!("there is no such option: there are {NAMES}"))),
        };
        if self.0.iter().any(|(other, _)| *other == field) {
            return Err(Error::new(name.span(), "this has been set already: keep only one"));
        }
        self.0.push((Ident::new(&field.to_string(), Span::call_site()), value));
        Ok(())
    }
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

fn variant(name: &LitStr, variants: &[&str]) -> Result<Ident> {
    let found = variants.iter().find(|variant| variant.eq_ignore_ascii_case(name.value().trim()));
    let names = variants.join(", ").to_lowercase();
    let found = found.ok_or_else(|| Error::new(name.span(), format!("choose one of {names}")))?;
    Ok(format_ident!("{found}", span = name.span()))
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
