//! The function that the attribute is on, and the signatures that cannot work.

use proc_macro2::{Group, Ident, Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::parse::{Parse, ParseStream};
use syn::{
    Attribute, Error, FnArg, GenericParam, Pat, Result, ReturnType, Signature, Type, Visibility,
};

pub struct Function {
    pub attributes: Vec<Attribute>,
    pub visibility: Visibility,
    pub signature: Signature,
    pub body: Group,
    pub arguments: Vec<Argument>,
    /// The result's type, with its lifetimes left to inference.
    pub output: TokenStream,
}

pub struct Argument {
    pub name: Ident,
    pub passing: Passing,
    /// The parameter's type, less the outermost reference, with its lifetimes left to inference.
    pub referent: TokenStream,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Passing {
    Owned,
    Shared,
    Mutable,
}

impl Parse for Function {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let misplaced = |_| {
            Error::new(Span::call_site(), "`#[cofferdam::sandbox]` goes on a function with a body")
        };
        let (attributes, visibility) = (input.call(Attribute::parse_outer)?, input.parse()?);
        let signature: Signature = input.parse().map_err(misplaced)?;
        let body = input.parse().map_err(misplaced)?;
        check_signature(&signature)?;
        let arguments = signature.inputs.iter().enumerate().map(argument).collect::<Result<_>>()?;
        let output = output(&signature.output)?;
        Ok(Self { attributes, visibility, signature, body, arguments, output })
    }
}

fn check_signature(signature: &Signature) -> Result<()> {
    if let Some(keyword) = signature.constness {
        return refuse(keyword, "a sandboxed function runs at run time: remove `const`");
    }
    if let Some(dots) = &signature.variadic {
        return refuse(dots, "a sandboxed function cannot be variadic: pass a slice");
    }
    match signature.generics.params.iter().find(|it| !matches!(it, GenericParam::Lifetime(_))) {
        Some(parameter) => refuse(parameter, GENERIC),
        None => Ok(()),
    }
}

const GENERIC: &str = "a sandboxed function cannot be generic: sandbox one with concrete types, \
                       and have it call the generic one";

fn argument((index, input): (usize, &FnArg)) -> Result<Argument> {
    let FnArg::Typed(input) = input else {
        let why = "a sandboxed function cannot take `self`: move the body to a free function that \
                   takes the fields it needs, and call that from the method";
        return refuse(input, why);
    };
    if let Some(condition) = input.attrs.iter().find(|it| it.path().is_ident("cfg")) {
        return refuse(
            condition,
            "an argument cannot be conditional: put the `cfg` on the function",
        );
    }
    check_type(input.ty.to_token_stream())?;
    let (passing, referent) = match bare(&input.ty) {
        Type::Reference(it) if it.lifetime.as_ref().is_some_and(|it| it.ident == "static") => {
            let why = "the domain's copy lasts only as long as the call: remove `'static`";
            return refuse(&it.lifetime, why);
        }
        Type::Reference(it) if it.mutability.is_some() => (Passing::Mutable, &*it.elem),
        Type::Reference(it) => (Passing::Shared, &*it.elem),
        owned => (Passing::Owned, owned),
    };
    // The name shows in the function's documentation. Its span keeps it apart from the user's.
    let name = match &*input.pat {
        Pat::Ident(pattern) => pattern.ident.clone(),
        _ => format_ident!("argument_{index}", span = Span::mixed_site()),
    };
    Ok(Argument { name, passing, referent: infer_lifetimes(referent.to_token_stream()) })
}

fn output(output: &ReturnType) -> Result<TokenStream> {
    let ReturnType::Type(_, output) = output else { return Ok(quote!(())) };
    let tokens = output.to_token_stream();
    check_type(tokens.clone())?;
    if let Type::Never(never) = bare(output) {
        return refuse(
            never,
            "a sandboxed call ends even if its body does not: return `()` or a `Result`",
        );
    }
    let is_reference =
        |token: &&TokenTree| matches!(token, TokenTree::Punct(it) if it.as_char() == '&');
    match flatten(tokens.clone()).iter().find(is_reference) {
        Some(reference) => {
            let why = "the host cannot borrow a domain's memory: return an owned value, such as a \
                       `String` or a `Vec`";
            refuse(reference, why)
        }
        None => Ok(infer_lifetimes(tokens)),
    }
}

/// Refuses a type whose syntax shows that it cannot cross. The run time's traits judge the rest.
fn check_type(tokens: TokenStream) -> Result<()> {
    let tokens = flatten(tokens);
    for (index, token) in tokens.iter().enumerate() {
        let next = tokens.get(index + 1).map(ToString::to_string).unwrap_or_default();
        let why = match (token.to_string().as_str(), next.as_str()) {
            ("*", "const" | "mut") => {
                "a raw pointer means nothing in another domain: pass the data, as a slice or a \
                 value, or keep it in a named domain and pass an index"
            }
            ("fn", _) | ("impl" | "dyn", "Fn" | "FnMut" | "FnOnce") => {
                "a function cannot cross to a domain: call it by name in the body, or pass an enum \
                 that chooses it"
            }
            ("impl", _) => GENERIC,
            ("Self", _) => "a sandboxed function cannot use `Self`: write the type's name",
            _ => continue,
        };
        return refuse(token, why);
    }
    Ok(())
}

/// A type without the brackets, visible or not, that may be around it.
fn bare(outer: &Type) -> &Type {
    match outer {
        Type::Group(group) => bare(&group.elem),
        Type::Paren(parenthesised) => bare(&parenthesised.elem),
        _ => outer,
    }
}

fn flatten(tokens: TokenStream) -> Vec<TokenTree> {
    let leaves = |token| match token {
        TokenTree::Group(group) => flatten(group.stream()),
        leaf => vec![leaf],
    };
    tokens.into_iter().flat_map(leaves).collect()
}

fn infer_lifetimes(tokens: TokenStream) -> TokenStream {
    let mut follows_apostrophe = false;
    let rewrite = |token: TokenTree| {
        let is_apostrophe = matches!(&token, TokenTree::Punct(it) if it.as_char() == '\'');
        match (std::mem::replace(&mut follows_apostrophe, is_apostrophe), token) {
            (true, TokenTree::Ident(name)) if name != "static" => {
                Ident::new("_", name.span()).into()
            }
            (_, TokenTree::Group(old)) => {
                let mut new = Group::new(old.delimiter(), infer_lifetimes(old.stream()));
                new.set_span(old.span());
                new.into()
            }
            (_, other) => other,
        }
    };
    tokens.into_iter().map(rewrite).collect()
}

fn refuse<T>(what: impl ToTokens, why: &str) -> Result<T> {
    Err(Error::new_spanned(what, why))
}
