//! The function that the attribute is on, and the signatures that cannot work.

use proc_macro2::{Group, Ident, Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::parse::{Parse, ParseStream};
use syn::{Attribute, Error, FnArg, GenericArgument, GenericParam, ImplItemFn, Pat, PatType};
use syn::{PathArguments, Result, ReturnType, Signature, Type, TypeParamBound, Visibility};

pub struct Function {
    pub role: Role,
    pub attributes: Vec<Attribute>,
    pub visibility: Visibility,
    pub signature: Signature,
    pub body: TokenStream,
    pub arguments: Vec<Argument>,
    /// The result's type, with its lifetimes left to inference, and `()` for a constructor's object.
    pub output: TokenStream,
}

#[derive(Clone, Copy)]
pub enum Role {
    Free,
    /// Returns `Self`, or wraps that in a `Result` or an `Option`.
    Constructor {
        is_wrapped: bool,
    },
    /// Takes `self` in this way.
    Method(Passing),
}

pub struct Argument {
    pub name: Ident,
    pub passing: Passing,
    /// The parameter's type, less the outermost reference, with its lifetimes left to inference.
    pub referent: TokenStream,
    /// For a stream, its variant of the run time's `Stream`.
    pub stream: Option<Ident>,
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
            let why = "`#[cofferdam::sandbox]` goes on a function with a body, or an `impl` block";
            Error::new(Span::call_site(), why)
        };
        let (attributes, visibility) = (input.call(Attribute::parse_outer)?, input.parse()?);
        let signature: Signature = input.parse().map_err(misplaced)?;
        let body = input.parse::<Group>().map_err(misplaced)?.into_token_stream();
        if let Some(receiver) = signature.receiver() {
            return refuse(receiver, "to sandbox a method, put the attribute on its `impl` block");
        }
        let (arguments, output) = (arguments(&signature)?, output(&signature.output)?);
        Ok(Self { role: Role::Free, attributes, visibility, signature, body, arguments, output })
    }
}

impl Function {
    /// A function in the `impl` block of the type `object`.
    pub fn member(item: &ImplItemFn, object: &Ident) -> Result<Self> {
        let ImplItemFn { attrs, vis, sig: signature, .. } = item.clone();
        if let Some(keyword) = signature.asyncness {
            return refuse(keyword, "a sandboxed method blocks its caller: remove `async`");
        }
        let (role, mut returned) = (role(&signature, object)?, signature.output.clone());
        if let Role::Constructor { is_wrapped } = role {
            *object_in(&mut returned, is_wrapped).expect("it has a role") = syn::parse_quote!(());
        }
        let (arguments, output) = (arguments(&signature)?, output(&returned)?);
        let body = TokenStream::new();
        Ok(Self { role, attributes: attrs, visibility: vis, signature, body, arguments, output })
    }

    pub fn is_constructor(&self) -> bool {
        matches!(self.role, Role::Constructor { .. })
    }

    /// A constructor's result type, with `handle` in place of its object.
    pub fn output_with(&self, handle: &TokenStream) -> TokenStream {
        let is_wrapped = matches!(self.role, Role::Constructor { is_wrapped: true });
        let mut output = self.signature.output.clone();
        *object_in(&mut output, is_wrapped).expect("it has a role") =
            Type::Verbatim(handle.clone());
        object_in(&mut output, false).to_token_stream()
    }
}

fn role(signature: &Signature, object: &Ident) -> Result<Role> {
    if let Some(receiver) = signature.receiver() {
        return Ok(Role::Method(match (&receiver.reference, receiver.mutability) {
            _ if receiver.colon_token.is_some() => {
                return refuse(receiver, "a sandboxed method takes `self`, `&self` or `&mut self`");
            }
            (None, _) => Passing::Owned,
            (_, None) => Passing::Shared,
            _ => Passing::Mutable,
        }));
    }
    let has_object = |&is_wrapped: &bool| {
        let mut output = signature.output.clone();
        let name = object_in(&mut output, is_wrapped).map(|it| bare(it).to_token_stream());
        name.map(|it| it.to_string()).is_some_and(|it| it == "Self" || *object == it)
    };
    let why = "this neither takes `self`, nor returns `Self` or a `Result` or an `Option` of it: \
               move it to another `impl` block";
    let is_wrapped = [false, true].into_iter().find(has_object);
    is_wrapped.map_or_else(
        || refuse(&signature.ident, why),
        |is_wrapped| Ok(Role::Constructor { is_wrapped }),
    )
}

/// The whole of a result's type, or the first argument of that type.
fn object_in(output: &mut ReturnType, is_wrapped: bool) -> Option<&mut Type> {
    let ReturnType::Type(_, whole) = output else { return None };
    if !is_wrapped {
        return Some(whole);
    }
    **whole = bare(whole).clone();
    let Type::Path(path) = &mut **whole else { return None };
    let PathArguments::AngleBracketed(list) = &mut path.path.segments.last_mut()?.arguments else {
        return None;
    };
    match list.args.first_mut()? {
        GenericArgument::Type(first) => Some(first),
        _ => None,
    }
}

fn arguments(signature: &Signature) -> Result<Vec<Argument>> {
    check_signature(signature)?;
    let typed = signature.inputs.iter().filter_map(|input| match input {
        FnArg::Typed(input) => Some(input),
        FnArg::Receiver(_) => None,
    });
    let arguments: Vec<_> = typed.enumerate().map(argument).collect::<Result<_>>()?;
    match arguments.iter().find(|it| it.stream.is_some() && signature.asyncness.is_some()) {
        Some(stream) => {
            refuse(&stream.referent, "a stream blocks: remove `async`, or pass a slice")
        }
        None => Ok(arguments),
    }
}

/// Recognises `impl Read` and `impl Write`, and the same with `dyn`.
fn stream(referent: &Type, passing: Passing) -> Result<Option<Ident>> {
    let bounds = match bare(referent) {
        Type::ImplTrait(it) => &it.bounds,
        Type::TraitObject(it) => &it.bounds,
        _ => return Ok(None),
    };
    let name = |bound: &TypeParamBound| match bound {
        TypeParamBound::Trait(it) => it.path.segments.last().map(|it| it.ident.to_string()),
        TypeParamBound::Lifetime(it) if it.ident == "static" => Some("static".into()),
        _ => None,
    };
    let mut names: Vec<_> = bounds.iter().filter_map(name).collect();
    names.retain(|name| !["Send", "Sync", "Sized", "Unpin"].contains(&&**name));
    let has = |wanted: &[&str]| names.iter().any(|name| wanted.contains(&&**name));
    let why = match &names[..] {
        _ if !has(&["Read", "Write", "BufRead", "Seek"]) => return Ok(None),
        _ if has(&["static"]) => "a stream lasts only as long as the call: remove `'static`",
        _ if passing == Passing::Shared => "a stream changes as it is used: take it by `&mut`",
        [only] if only == "Read" => return Ok(Some(format_ident!("Reader"))),
        [only] if only == "Write" => return Ok(Some(format_ident!("Writer"))),
        _ => "a stream is just `Read` or just `Write`: buffer it in the body, or pass a slice",
    };
    refuse(bounds, why)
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
                       and have it call the generic one. For a stream, write `impl Read` or `impl Write`";

fn argument((index, input): (usize, &PatType)) -> Result<Argument> {
    if let Some(condition) = input.attrs.iter().find(|it| it.path().is_ident("cfg")) {
        return refuse(
            condition,
            "an argument cannot be conditional: put the `cfg` on the function",
        );
    }
    let (passing, referent) = match bare(&input.ty) {
        Type::Reference(it) if it.lifetime.as_ref().is_some_and(|it| it.ident == "static") => {
            let why = "the domain's copy lasts only as long as the call: remove `'static`";
            return refuse(&it.lifetime, why);
        }
        Type::Reference(it) if it.mutability.is_some() => (Passing::Mutable, &*it.elem),
        Type::Reference(it) => (Passing::Shared, &*it.elem),
        owned => (Passing::Owned, owned),
    };
    let stream = stream(referent, passing)?;
    if stream.is_none() {
        check_type(input.ty.to_token_stream())?;
    }
    // The name shows in the function's documentation. Its span keeps it apart from the user's.
    let name = match &*input.pat {
        Pat::Ident(pattern) => pattern.ident.clone(),
        _ => format_ident!("argument_{index}", span = Span::mixed_site()),
    };
    Ok(Argument { name, passing, referent: infer_lifetimes(referent.to_token_stream()), stream })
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
            ("Self", _) => {
                "only a constructor in a `#[sandbox]` block can return `Self`: to pass a copy, \
                 write the type's name"
            }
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

pub fn refuse<T>(what: impl ToTokens, why: &str) -> Result<T> {
    Err(Error::new_spanned(what, why))
}
