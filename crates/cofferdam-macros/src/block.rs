//! The attribute on an `impl` block. In outline:
//!
//! ```text
//! impl Decoder {
//!     fn __sandboxed_new() -> Self { /* the constructor's body */ }
//!     fn feed(&mut self) { /* check that this is a guest; the method's body */ }
//! }
//! struct DecoderHandle(Handle);
//! const _: () = {
//!     /* for the block, whose entry drops the object, and for each function: a declaration */
//!     impl Decoder { fn new() -> DecoderHandle { /* call the entry in a new domain */ } }
//!     impl DecoderHandle { fn feed(&mut self) { /* call the entry in that domain */ } }
//! };
//! ```

use proc_macro2::{Group, Ident, Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{Attribute, ImplItem, ImplItemFn, ItemImpl, Meta, Result, Type, Visibility, parse_quote};

use crate::expand::{self, runtime};
use crate::function::{Function, Passing, Role, refuse};
use crate::options::Options;

/// The attributes that a function's counterpart in the host has too.
const SHARED_ATTRIBUTES: [&str; 4] = ["allow", "cfg", "doc", "must_use"];

pub fn expand(mut block: ItemImpl, options: &Options) -> Result<TokenStream> {
    let name = type_name(&block)?;
    let handle = options.handle.clone().unwrap_or_else(|| format_ident!("{name}Handle"));
    let mut members = Vec::new();
    for item in functions(&mut block) {
        let options = options.for_member(take_own_options(&mut item.attrs)?)?;
        members.push((Function::member(item, &name)?, options));
    }
    let constructors = members.iter().map(|it| &it.0).filter(|it| it.is_constructor());
    let Some(widest) = constructors.clone().max_by_key(|it| width(&it.visibility)) else {
        return refuse(&block.self_ty, "add a constructor to this block: one that returns `Self`");
    };
    let renamed: Vec<_> = constructors.map(|it| &it.signature.ident).collect();
    functions(&mut block).for_each(|item| keep_for_guest(item, &name, &renamed));

    let (runtime, visibility) = (runtime(Span::call_site()), &widest.visibility);
    let expansion = Expansion { object: &block.self_ty, name: &name, handle: &handle };
    let numbered = || members.iter().zip((0..).map(|it: u32| format_ident!("__SANDBOX_{it}")));
    let parts =
        numbered().map(|((function, options), id)| expansion.member(function, options, &id));
    let registrations = numbered().map(|((function, _), id)| {
        let conditions = named(&function.attributes, &["cfg"]);
        quote!(#(#conditions)* #id.register();)
    });
    let constructor = expand::constructor(&quote!(__SANDBOX.register(); #(#registrations)*));
    let declaration = expand::declaration(&name.to_string(), options, true);
    let doc = format!("A `{name}` that lives in a domain of its own.");
    Ok(quote! {
        #block

        #[doc = #doc]
        #[derive(Debug)]
        #visibility struct #handle(#runtime::Handle);

        const _: () = {
            extern "C" fn __sandbox_entry(inbox: #runtime::Inbox, orders: u64) -> #runtime::Outbox {
                #runtime::serve(&__SANDBOX, inbox, orders, |_, _| #runtime::drop_object())
            }
            static __SANDBOX: #runtime::Declaration = #declaration;
            #constructor
            #(#parts)*
        };
    })
}

struct Expansion<'a> {
    object: &'a Type,
    name: &'a Ident,
    handle: &'a Ident,
}

impl Expansion<'_> {
    /// A function's declaration, which holds its entry, and its counterpart in the host.
    fn member(&self, function: &Function, options: &Options, id: &Ident) -> TokenStream {
        let (Self { object, name, handle }, runtime) = (self, runtime(Span::call_site()));
        let (ident, this) = (&function.signature.ident, Ident::new("object", Span::mixed_site()));
        let guest = expand::guest(function, id, |arguments| {
            let call = |path, first| expand::call(function, path, quote!(#first #arguments));
            let inner = inner_name(ident);
            let [method, constructor] = [ident, &inner].map(|it| quote!(<#object>::#it));
            match function.role {
                Role::Method(Passing::Owned) => {
                    call(method, quote!(#runtime::take_object::<#object>(),))
                }
                Role::Method(_) => {
                    let call = call(method, quote!(#this,));
                    quote!(#runtime::with_object(|#this: &mut #object| #call))
                }
                _ => map(
                    function,
                    &call(constructor, quote!()),
                    &quote!(#runtime::keep_object::<#object>),
                ),
            }
        });

        let mut signature = expand::with_plain_names(function);
        let (owner, body) = if function.is_constructor() {
            let output = function.output_with(&handle.to_token_stream());
            signature.output = parse_quote!(-> #output);
            let host = expand::host(function, id, Some(&quote!(#this)));
            let outcome = Ident::new("outcome", Span::mixed_site());
            let wrapped = map(function, &quote!(#outcome), &quote!((|()| #handle(#this))));
            let body = quote! {
                let #this = #runtime::Handle::new::<#object>(&__SANDBOX);
                let #outcome = { #host };
                #wrapped
            };
            (object.to_token_stream(), body)
        } else {
            let receiver = signature.receiver().map(|it| it.self_token);
            (handle.to_token_stream(), expand::host(function, id, Some(&quote!(#receiver.0))))
        };
        let (visibility, conditions) =
            (&function.visibility, named(&function.attributes, &["cfg"]));
        let attributes = named(&function.attributes, &SHARED_ATTRIBUTES);
        let declaration = expand::declaration(&format!("{name}::{ident}"), options, true);
        quote! {
            #(#conditions)*
            static #id: #runtime::Declaration = {
                #guest
                #declaration
            };
            #(#conditions)*
            impl #owner {
                #(#attributes)*
                #[allow(dead_code, clippy::let_unit_value, clippy::new_ret_no_self, clippy::redundant_closure_call)]
                #visibility #signature { #body }
            }
        }
    }
}

/// Applies `with` to the object's place in a constructor's result.
fn map(constructor: &Function, result: &TokenStream, with: &TokenStream) -> TokenStream {
    match constructor.role {
        Role::Constructor { is_wrapped: true } => quote!(#result.map(#with)),
        _ => quote!(#with(#result)),
    }
}

fn type_name(block: &ItemImpl) -> Result<Ident> {
    if let Some((_, path, _)) = &block.trait_ {
        let why = "put the attribute on the type's own `impl` block, and implement the trait for \
                   the handle";
        return refuse(path, why);
    }
    let mut object = &*block.self_ty;
    while let Type::Group(group) = object {
        object = &group.elem;
    }
    match object {
        Type::Path(path) if block.generics.params.is_empty() => {
            Ok(path.path.segments.last().expect("a path has a segment").ident.clone())
        }
        _ => refuse(object, "a sandboxed type cannot be generic: wrap it in one that is not"),
    }
}

fn functions(block: &mut ItemImpl) -> impl Iterator<Item = &mut ImplItemFn> {
    block.items.iter_mut().filter_map(|item| match item {
        ImplItem::Fn(function) => Some(function),
        _ => None,
    })
}

/// Removes a function's own `#[sandbox(..)]`, and returns what is in its parentheses.
fn take_own_options(attributes: &mut Vec<Attribute>) -> Result<TokenStream> {
    let is_ours =
        |it: &mut Attribute| it.path().segments.last().is_some_and(|it| it.ident == "sandbox");
    let own = attributes.extract_if(.., is_ours).map(|attribute| match attribute.meta {
        Meta::Path(_) => Ok(TokenStream::new()),
        meta => meta.require_list().map(|list| list.tokens.clone()),
    });
    own.collect()
}

fn width(visibility: &Visibility) -> u8 {
    match visibility {
        Visibility::Inherited => 0,
        Visibility::Restricted(scope) => 1 + u8::from(scope.path.is_ident("crate")),
        Visibility::Public(_) => 3,
    }
}

fn named<'a>(attributes: &'a [Attribute], names: &[&str]) -> Vec<&'a Attribute> {
    attributes.iter().filter(|it| names.iter().any(|name| it.path().is_ident(name))).collect()
}

fn inner_name(constructor: &Ident) -> Ident {
    format_ident!("__sandboxed_{constructor}")
}

/// Leaves a function as its author wrote it, but that constructors have other names, and that
/// nothing runs in the host.
fn keep_for_guest(item: &mut ImplItemFn, object: &Ident, constructors: &[&Ident]) {
    let (runtime, path) = (runtime(Span::call_site()), format!("{object}::{}", item.sig.ident));
    if constructors.contains(&&item.sig.ident) {
        (item.sig.ident, item.vis) = (inner_name(&item.sig.ident), Visibility::Inherited);
    }
    let statements = &item.block.stmts;
    let statements = rename(quote!(#(#statements)*), object, constructors);
    let span = item.block.brace_token.span.join();
    let body = quote_spanned!(span=> { #runtime::require_domain(#path); #statements });
    item.block = parse_quote!(#body);
}

/// Has each `Self::new` call the constructor's body, and not make another handle.
fn rename(tokens: TokenStream, object: &Ident, constructors: &[&Ident]) -> TokenStream {
    let mut done: Vec<TokenTree> = Vec::new();
    for token in tokens {
        let follows_type = matches!(&done[..], [.., TokenTree::Ident(owner), TokenTree::Punct(_), TokenTree::Punct(colon)]
            if (owner == "Self" || owner == object) && colon.as_char() == ':');
        done.push(match token {
            TokenTree::Ident(name) if follows_type && constructors.contains(&&name) => {
                inner_name(&name).into()
            }
            TokenTree::Group(old) => {
                let mut new =
                    Group::new(old.delimiter(), rename(old.stream(), object, constructors));
                new.set_span(old.span());
                new.into()
            }
            other => other,
        });
    }
    done.into_iter().collect()
}
