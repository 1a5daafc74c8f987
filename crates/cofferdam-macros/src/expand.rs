//! The code that takes a function's place. In outline:
//!
//! ```text
//! fn decode(png: &[u8]) -> Picture {
//!     fn __sandboxed(png: &[u8]) -> Picture { /* the body */ }
//!     extern "C" fn __sandbox_entry(..) { /* in a guest: unpack, call the body, pack */ }
//!     static __SANDBOX: Declaration = /* the name, the entry and the options */;
//!
//!     if /* this is its domain already */ { return __sandboxed(png) }
//!     /* pack, call the entry in a domain, unpack, write back */
//! }
//! ```
//!
//! How each type travels is left to the run time: see `Choose` there.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{FnArg, Signature, parse_quote};

use crate::function::{Argument, Function, Passing};
use crate::options::Options;

pub fn function(function: &Function, options: &Options) -> TokenStream {
    let Function { attributes, visibility, signature, body, .. } = function;
    let (runtime, id) = (runtime(Span::call_site()), format_ident!("__SANDBOX"));
    let inner = Signature { ident: format_ident!("__sandboxed"), abi: None, ..signature.clone() };
    let call_body = |arguments| call(function, quote!(__sandboxed), arguments);
    let names = function.arguments.iter().map(|argument| &argument.name);
    let (direct, wait) = (call_body(quote!(#(#names),*)), wait(function));
    let (guest, host) = (guest(function, &id, call_body), host(function, &id, None));
    let declaration = declaration(&signature.ident.to_string(), options, false);
    let (outer, constructor) = (with_plain_names(function), constructor(&quote!(#id.register();)));
    quote! {
        #(#attributes)*
        #visibility #outer {
            #inner #body

            #guest

            static #id: #runtime::Declaration = #declaration;
            #constructor

            if #id.is_here() {
                return #direct #wait;
            }
            #host
        }
    }
}

/// A constant expression, for the `__sandbox_entry` that is in scope.
pub fn declaration(name: &str, options: &Options, is_in_block: bool) -> TokenStream {
    let runtime = runtime(Span::call_site());
    let options = options.to_tokens(&runtime);
    let block = if is_in_block { quote!(Some(&__SANDBOX)) } else { quote!(None) };
    quote! {
        #runtime::Declaration::new(
            ::core::concat!(::core::module_path!(), "::", #name),
            __sandbox_entry,
            #options,
            ::core::option::Option::#block,
        )
    }
}

/// Has `statements` run before `main`.
pub fn constructor(statements: &TokenStream) -> TokenStream {
    quote! {
        #[used]
        #[unsafe(link_section = ".init_array")]
        static __SANDBOX_CONSTRUCTOR: extern "C" fn() = {
            extern "C" fn register() {
                #statements
            }
            register
        };
    }
}

/// The entry of the declaration `id`. `call_body` makes an expression of the arguments.
pub fn guest(
    function: &Function,
    id: &Ident,
    call_body: impl FnOnce(TokenStream) -> TokenStream,
) -> TokenStream {
    let (runtime, span) = (runtime(Span::call_site()), Span::mixed_site());
    let [arguments, reply, output] =
        ["arguments", "reply", "output"].map(|it| Ident::new(it, span));
    let (mut unpack, mut lend, mut pack, mut streams) = (vec![], vec![], vec![], 0u64..);
    for (index, argument) in function.arguments.iter().enumerate() {
        if argument.stream.is_some() {
            let borrow = (argument.passing == Passing::Mutable).then(|| quote!(&mut));
            let number = streams.next();
            lend.push(quote!(#borrow #runtime::Remote(#number)));
            continue;
        }
        let (held, way) = (format_ident!("held_{index}", span = span), way(argument));
        let (binding, lent) = match argument.passing {
            Passing::Owned => (quote!(#held), quote!(#held)),
            Passing::Shared => (quote!(#held), quote!(&*#held)),
            Passing::Mutable => (quote!(mut #held), quote!(&mut *#held)),
        };
        let hold = method(argument.referent.span(), "Way", "hold");
        unpack.push(quote!(let #binding = #hold(#way, #arguments);));
        lend.push(lent);
        if argument.passing == Passing::Mutable {
            let send_back = method(argument.referent.span(), "WayBack", "send_back");
            pack.push(quote!(#send_back(#way, &*#held, #reply);));
        }
    }
    let mut call = call_body(quote!(#(#lend),*));
    if function.signature.asyncness.is_some() {
        call = quote!(#runtime::block_on(#call));
    }
    let (outcome, send) = (outcome(function), method(function.output.span(), "Outcome", "send"));
    let unused = unpack.is_empty().then(|| quote!(let _ = #arguments;));
    quote_spanned! {span=>
        extern "C" fn __sandbox_entry(inbox: #runtime::Inbox, orders: u64) -> #runtime::Outbox {
            #runtime::serve(&#id, inbox, orders, |#arguments, #reply| {
                #unused
                #(#unpack)*
                let #output = #call;
                #send(#outcome, &#output, #reply);
                #(#pack)*
            })
        }
    }
}

/// The statements that make the call: through `handle`, or else in any instance of the domain.
pub fn host(function: &Function, id: &Ident, handle: Option<&TokenStream>) -> TokenStream {
    let (runtime, span) = (runtime(Span::call_site()), Span::mixed_site());
    let [request, reply] = ["request", "reply"].map(|it| Ident::new(it, span));
    let (mut pack, mut unpack, mut changed, mut store) = (vec![], vec![], vec![], vec![]);
    let (mut owned, mut streams) = (vec![], vec![]);
    for (index, argument) in function.arguments.iter().enumerate() {
        let (Argument { name, passing, referent, stream }, way) = (argument, way(argument));
        if let Some(variant) = stream {
            let held = format_ident!("stream_{index}", span = span);
            owned.push(quote!(let mut #held = #name;));
            streams.push(quote!(#runtime::Stream::#variant(&mut #held)));
            continue;
        }
        let lent = if *passing == Passing::Owned { quote!(&#name) } else { quote!(&*#name) };
        let send = method(referent.span(), "Way", "send");
        pack.push(quote!(#send(#way, #lent, &mut #request);));
        if *passing == Passing::Mutable {
            let new = format_ident!("new_{index}", span = span);
            let [receive, assign] =
                ["receive", "store"].map(|it| method(referent.span(), "WayBack", it));
            unpack.push(quote!(#receive(#way, &*#name, #reply)?));
            store.push(quote!(#assign(#way, #new, #name);));
            changed.push(new);
        }
    }
    let outcome = outcome(function);
    let [receive, fail] =
        ["receive", "fail"].map(|it| method(function.output.span(), "Outcome", it));
    let call = match (handle, wait(function)) {
        (Some(handle), _) => quote!(#handle.call(&#id, #request, &mut [#(#streams),*])),
        (None, Some(wait)) => quote!(#request.call_later(&#id) #wait),
        _ if streams.is_empty() => quote!(#request.call(&#id)),
        _ => quote!(#request.call_with_streams(&#id, &mut [#(#streams),*])),
    };
    let mutability = (!pack.is_empty()).then(|| quote!(mut));
    quote_spanned! {span=>
        let #mutability #request = #runtime::Request::default();
        #(#owned)*
        #(#pack)*
        match #runtime::read(&#id, #call, |#reply| {
            ::core::result::Result::Ok((#receive(#outcome, #reply)?, #(#unpack),*))
        }) {
            ::core::result::Result::Ok((output, #(#changed),*)) => {
                #(#store)*
                output
            }
            ::core::result::Result::Err(error) => #fail(#outcome, error),
        }
    }
}

/// The signature with a name in place of each pattern.
pub fn with_plain_names(function: &Function) -> Signature {
    let (mut signature, mut arguments) = (function.signature.clone(), function.arguments.iter());
    for input in &mut signature.inputs {
        match input {
            FnArg::Typed(input) => {
                let name = arguments.next().map(|argument| &argument.name);
                input.attrs.clear();
                *input.pat = parse_quote!(#name);
            }
            FnArg::Receiver(it) if it.reference.is_none() => it.mutability = None,
            FnArg::Receiver(_) => {}
        }
    }
    signature
}

pub fn call(function: &Function, path: TokenStream, arguments: TokenStream) -> TokenStream {
    match function.signature.unsafety {
        Some(_) => quote!(unsafe { #path(#arguments) }),
        None => quote!(#path(#arguments)),
    }
}

fn wait(function: &Function) -> Option<TokenStream> {
    function.signature.asyncness.map(|_| quote!(.await))
}

fn way(argument: &Argument) -> TokenStream {
    let choice = match argument.passing {
        Passing::Owned => quote!(owned),
        Passing::Shared => quote!(shared),
        Passing::Mutable => quote!(mutable),
    };
    choose(&argument.referent, &choice)
}

fn outcome(function: &Function) -> TokenStream {
    choose(&function.output, &quote!(outcome))
}

/// An expression with the span of the type, which is where an error about it belongs.
fn choose(what: &TokenStream, choice: &TokenStream) -> TokenStream {
    let span = Span::call_site().located_at(what.span());
    let runtime = runtime(span);
    quote_spanned!(span=> {
        use #runtime::{Otherwise as _, WithIoError as _, WithOpaqueError as _};
        #runtime::Choose::<#what>::NEW.#choice()
    })
}

fn method(span: Span, owner: &str, name: &str) -> TokenStream {
    let span = Span::call_site().located_at(span);
    let (runtime, owner, name) = (runtime(span), Ident::new(owner, span), Ident::new(name, span));
    quote_spanned!(span=> #runtime::#owner::#name)
}

pub fn runtime(span: Span) -> TokenStream {
    quote_spanned!(span=> ::cofferdam::sandbox::__private)
}
