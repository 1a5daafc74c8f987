//! The `#[test]` attribute of `cofferdam-testkit`.

use proc_macro::TokenStream;

/// Registers a function with the testkit's harness.
#[proc_macro_attribute]
pub fn test(_: TokenStream, mut function: TokenStream) -> TokenStream {
    let mut words = function.clone().into_iter().skip_while(|word| word.to_string() != "fn");
    let name = words.nth(1).expect("a test is a function");
    function.extend(format!("::testkit::register!({name});").parse::<TokenStream>());
    function
}
