//! The calling convention, from the host to gcc's code and back.

use std::fmt::Debug;
use std::sync::LazyLock;

use cofferdam::{CType, Complex, Function, Image, LongDouble, Ptr, c_struct, c_union};
use testkit::{fails, guest_library, open};

use crate::support::{Apply, BASIC, Guest, Unary};

pub static IMAGE: LazyLock<Image> = LazyLock::new(|| {
    let script = testkit::guest_source("domains/convention.map").display().to_string();
    open(guest_library("domains/convention.c", &[&format!("-Wl,--version-script={script}")]))
});

/// `samples` are the values that the guest has for this case.
fn agrees<T: CType + PartialEq + Debug + 'static>(case: &str, samples: [T; 2]) {
    type Take<T> = fn(i64, T, f64, T, T, T, T, i64, f64, Ptr<T>) -> T;
    type Host<T> = fn(i64, T, f64, T, T, T, T, i64, f64) -> T;
    let ([one, two], mut guest) = (samples, Guest::of(&IMAGE));
    let in_memory = IMAGE.variable::<[T; 2]>(&format!("samples_{case}")).unwrap();
    assert_eq!(guest.read(in_memory).unwrap(), samples, "{case} in memory");

    let seen = guest.alloc::<T>(5).unwrap();
    let args = (1, two, 2.5, one, one, two, one, 3, 4.5, seen);
    // Nine would overflow the x87 stack if each call left something on it.
    for _ in 0..9 {
        assert_eq!(guest.run::<Take<T>>(&format!("take_{case}"), args), two, "{case} as a result");
    }
    assert_eq!(guest.copy_out(seen, 5).unwrap(), [two, one, one, two, one], "{case} as arguments");

    let host = guest.callback::<Host<T>>(move |_, args| {
        assert_eq!(args, (1, one, 2.5, two, two, one, two, 3, 4.5));
        Ok(one)
    });
    let host = host.unwrap();
    for _ in 0..9 {
        guest.write(seen, &two).unwrap();
        guest.run::<fn(Function<Host<T>>, Ptr<T>)>(&format!("give_{case}"), (host, seen));
        assert_eq!(guest.read(seen).unwrap(), one, "{case} from a callback");
    }
}

#[test]
fn scalars() {
    agrees("i8", [-5_i8, 100]);
    agrees("u16", [u16::MAX, 7]);
    agrees("i32", [-70000, 9]);
    agrees("u64", [u64::MAX, 1 << 40]);
    agrees("i128", [-3_i128, 5 << 100]);
    agrees("boolean", [true, false]);
    agrees("f32", [1.5_f32, -0.25]);
    agrees("f64", [1e300, -0.125]);
    agrees("f80", [1.5, -1024.25].map(LongDouble::from));
}

macro_rules! structs {
    ($($name:ident $fields:tt)*) => {
        c_struct!($(#[derive(Debug, PartialEq)] struct $name $fields)*);
    };
}

structs! {
    Doubles { a: f64, b: f64 }
    Bytes { a: i8, b: i8, c: i8 }
    Longs { a: i64, b: i64 }
    Floats { a: f32, b: f32, c: f32 }
    Shared { a: i32, b: f32 }
    DoubleInt { a: f64, b: i32 }
    ShortDouble { a: i16, b: f64 }
    Nested { a: Shared, b: [f32; 2] }
    Large { a: i8, b: [i64; 3], c: f64 }
    Extended { a: LongDouble }
    Aligned { a: i8, b: i128 }
}

#[test]
fn structs_by_value() {
    agrees("complex_double", [Doubles { a: 1., b: 2. }, Doubles { a: 3., b: 4. }]);
    agrees("bytes", [Bytes { a: 1, b: 2, c: 3 }, Bytes { a: -4, b: 5, c: 6 }]);
    agrees("longs", [Longs { a: 1, b: -2 }, Longs { a: 3, b: 4 }]);
    agrees("floats", [Floats { a: 1., b: 2., c: 3. }, Floats { a: 4., b: 5., c: 6. }]);
    agrees("shared", [Shared { a: 1, b: 2. }, Shared { a: -3, b: 4. }]);
    agrees("double_int", [DoubleInt { a: 1., b: 2 }, DoubleInt { a: 3., b: -4 }]);
    agrees("short_double", [ShortDouble { a: 1, b: 2. }, ShortDouble { a: -3, b: 4. }]);
    let nested = |a, b, rest| Nested { a: Shared { a, b }, b: rest };
    agrees("nested", [nested(1, 2., [3., 4.]), nested(5, 6., [7., 8.])]);
    agrees("large", [Large { a: 1, b: [2, 3, 4], c: 5. }, Large { a: 6, b: [7, 8, 9], c: 10. }]);
    agrees("extended", [1.5, -2.5].map(|a| Extended { a: a.into() }));
    agrees("aligned", [Aligned { a: 1, b: 2 }, Aligned { a: 3, b: -4 }]);
}

#[test]
fn complex_numbers() {
    fn samples<T: From<f64>>() -> [Complex<T>; 2] {
        [(1., 2.), (3., 4.)].map(|(re, im)| Complex { re: re.into(), im: im.into() })
    }
    agrees("complex_float", [Complex { re: 1f32, im: 2. }, Complex { re: 3., im: 4. }]);
    agrees("complex_double", samples::<f64>());
    agrees("complex_extended", samples::<LongDouble>());
}

#[test]
fn unions_by_value() {
    c_union! {
        #[derive(Debug, PartialEq)]
        union Real { wide: f64, narrow: f32 }
        #[derive(Debug, PartialEq)]
        union Halves { pair: [i64; 2], mixed: DoubleInt }
        #[derive(Debug, PartialEq)]
        union Clash { pair: [f64; 2], extended: LongDouble }
    }
    agrees("real", [1.5f64, -2.5].map(|wide| Real { storage: [wide.to_bits()] }));
    agrees("halves", [[1, 2], [3, 4]].map(|storage| Halves { storage }));
    let clash = |pair: [f64; 2]| Clash { storage: [bytemuck::cast(pair)] };
    agrees("clash", [[1., 2.], [3., 4.]].map(clash));
}

#[test]
#[rustfmt::skip]
fn variadic_functions_with_more_arguments_than_registers() {
    type I = i32;
    type D = f64;
    type Weigh = fn(Ptr<u8>, D, I, D, I, D, I, D, I, D, I, D, I, D, I, D, I, D, I, D) -> D;
    type Many = fn(I, D, I, D, I, D, I, D, I, D, I, D, I, D, I, D, I, D, I, D) -> D;
    let mut guest = Guest::of(&IMAGE);
    let kinds = guest.copy_in_c_string("dididididididididid").unwrap();
    let args = (kinds, 1., 2, 3., 4, 5., 6, 7., 8, 9., 10, 11., 12, 13., 14, 15., 16, 17., 18, 19.);
    assert_eq!(guest.run::<Weigh>("weigh", args), (1..20).map(|n| D::from(n * n)).sum());

    let host = guest.callback::<Many>(|_, n| {
        assert_eq!([n.0, n.2, n.4, n.6, n.8, n.10, n.12, n.14, n.16, n.18], [1, 3, 5, 7, 9, 11, 13, 15, 17, 19]);
        assert_eq!([n.1, n.3, n.5, n.7, n.9, n.11, n.13, n.15, n.17, n.19], [2., 4., 6., 8., 10., 12., 14., 16., 18., 20.]);
        Ok(0.5)
    }).unwrap();
    assert_eq!(guest.run::<fn(Function<Many>) -> D>("give_many", (host,)), 0.5);
}

#[test]
fn the_c_librarys_own_variadic_function() {
    type Print = fn(Ptr<u8>, usize, Ptr<u8>, i32, f64, Ptr<u8>, LongDouble) -> i32;
    let mut guest = Guest::basic();
    let buffer = guest.alloc(64).unwrap();
    let [format, word] = ["%d %.2f %s %.1Lf", "and"].map(|t| guest.copy_in_c_string(t).unwrap());
    let length = guest.run::<Print>("snprintf", (buffer, 64, format, -7, 0.25, word, 9.5.into()));
    assert_eq!((length, &*guest.read_c_string(buffer).unwrap()), (15, c"-7 0.25 and 9.5"));
}

#[test]
fn errno_in_both_directions() {
    let mut guest = Guest::basic();
    assert_eq!(guest.run::<fn(i32) -> i32>("close", (99,)), -1);
    assert_eq!(guest.errno().unwrap(), libc::EBADF);
    guest.set_errno(0).unwrap();
    assert_eq!(guest.errno().unwrap(), 0);

    let host = guest.callback::<Unary>(|guest, _| {
        assert_eq!(guest.errno()?, libc::EDOM);
        Ok(guest.set_errno(libc::EIO).map(|()| 0)?)
    });
    let host = host.unwrap();
    assert_eq!(guest.run::<fn(Function<Unary>) -> i32>("errno_after", (host,)), libc::EIO);
}

#[test]
fn data_symbols_are_each_domains_own() {
    let (mut one, two) = (Guest::basic(), Guest::basic());
    let counter = BASIC.variable::<i64>("counter").unwrap();
    one.write(counter, &41).unwrap();
    assert_eq!(one.count(), 42);
    assert_eq!((one.read(counter).unwrap(), two.read(counter).unwrap()), (42, 0));
}

#[test]
fn a_thread_local_variable_is_found_through_its_domain() {
    let missing = cofferdam::ErrorKind::MissingSymbol;
    fails(BASIC.variable::<i64>("per_thread"), missing, "Domain::variable");
    let mut guest = Guest::basic();
    let variable = guest.variable::<i64>("per_thread").unwrap();
    assert_eq!(guest.read(variable).unwrap(), 5);
    guest.write(variable, &6).unwrap();
    assert_eq!(guest.run::<fn() -> i64>("get_per_thread", ()), 6);
}

#[test]
fn versioned_and_indirect_symbols() {
    let mut guest = Guest::of(&IMAGE);
    let names = ["versioned@V1", "versioned@V2", "versioned@@V2", "versioned", "indirect"];
    assert_eq!(names.map(|name| guest.run::<fn() -> i32>(name, ())), [1, 2, 2, 2, 77]);
}

#[test]
fn function_pointers_come_out_and_go_back_in() {
    let mut guest = Guest::basic();
    let twice = guest.run::<fn() -> Function<Unary>>("get_twice", ());
    assert_eq!(twice, guest.function("twice").unwrap());
    assert_eq!(guest.run::<Apply>("apply", (BASIC.function("twice").unwrap(), 3)), 6);
    assert_eq!(guest.call(&twice, (4,)).unwrap(), 8);
    assert_eq!(guest.run::<Apply>("apply", (twice, 5)), 10);
}
