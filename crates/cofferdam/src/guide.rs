//! The manual. Start with [`rust`], or with [`sandbox`] to isolate a function of your own.

macro_rules! pages {
    ($($page:ident)*) => {$(
        #[doc = cofferdam_macros::guide!($page)]
        pub mod $page {}
    )*};
}

pages! {
    addresses alternatives architecture bindgen c cli compatibility cpp debugging engines go hosts
    linux monitoring performance policy processes python rust safe_regions sandbox secrets security servers
    tls_keys vaults verifier
}
