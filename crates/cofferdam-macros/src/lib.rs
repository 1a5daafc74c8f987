//! The `#[cofferdam::sandbox]` attribute. Use it through the `cofferdam` crate.

mod block;
mod expand;
mod function;
mod guide;
mod options;

use proc_macro::TokenStream;

use crate::function::Function;
use crate::options::{Options, Target};

// Rustdoc would add any text here to that of the `cofferdam` crate.
#[allow(missing_docs)]
#[proc_macro_attribute]
pub fn sandbox(options: TokenStream, item: TokenStream) -> TokenStream {
    let expanded = match syn::parse::<syn::ItemImpl>(item.clone()) {
        Ok(block) => Options::parse(options.into(), Target::Block)
            .and_then(|options| block::expand(block, &options)),
        Err(_) => Options::parse(options.into(), Target::Function).and_then(|options| {
            Ok(expand::function(&syn::parse::<Function>(item.clone())?, &options))
        }),
    };
    // The item stays, so that its callers get no errors of their own. The build fails anyway.
    expanded.map_or_else(
        |error| [error.into_compile_error().into(), item].into_iter().collect(),
        Into::into,
    )
}

/// The text of a page of the `cofferdam` crate's manual, with links that work in rustdoc.
#[doc(hidden)]
#[proc_macro]
pub fn guide(page: TokenStream) -> TokenStream {
    let text = guide::for_rustdoc(&page.to_string());
    proc_macro::TokenTree::from(proc_macro::Literal::string(&text)).into()
}
