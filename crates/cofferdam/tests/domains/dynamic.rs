//! Signatures that are known only at run time, from the host to gcc's code and back.

use std::ffi::c_void;

use cofferdam::dynamic::Value::{Bytes, Float, Signed, Unsigned, Void};
use cofferdam::dynamic::{Prototype, Type, Value};
use cofferdam::{ErrorKind, LongDouble, Ptr, Result};
use testkit::fails;

use crate::convention::IMAGE;
use crate::support::Guest;

fn code(guest: &Guest, name: &str) -> Ptr<c_void> {
    guest.image.function::<fn()>(name).unwrap().as_ptr()
}

fn call(
    guest: &mut Guest,
    name: &str,
    (arguments, result): (&[Type], Type),
    args: &[Value],
) -> Result<Value<'static>> {
    let (code, prototype) = (code(guest, name), Prototype::new(arguments, &result)?);
    guest.call_dynamic(code, &prototype, args.iter().copied(), &mut [])
}

/// Has the guest's samples of this case go each way. `padding` is what gcc need not copy.
fn agrees(case: &str, t: Type, padding: std::ops::Range<usize>) {
    let mut guest = Guest::of(&IMAGE);
    let samples = IMAGE.variable::<u8>(&format!("samples_{case}")).unwrap();
    let samples = guest.copy_out(samples, 2 * t.size()).unwrap();
    let (one, two) = samples.split_at(t.size());
    let seen = guest.alloc::<u8>(5 * t.size()).unwrap();
    let see = |guest: &Guest, index| {
        let mut bytes = guest.copy_out(seen.add(index * t.size()), t.size()).unwrap();
        bytes[padding.clone()].fill(0);
        bytes
    };

    // The host's callback passes its arguments on to `take`, and returns what that does.
    let types = [Type::I64, t, Type::F64, t, t, t, t, Type::I64, Type::F64, Type::POINTER];
    let (take, of_take) =
        (code(&guest, &format!("take_{case}")), Prototype::new(&types, &t).unwrap());
    let host = guest.callback_dynamic(
        &Prototype::new(&types[..9], &t).unwrap(),
        move |guest, args, room| {
            let args = [args, &[Value::Ptr(seen.cast())]].concat();
            Ok(guest.call_dynamic(take, &of_take, args, room)?)
        },
    );
    let host = Value::Ptr(host.unwrap());
    // Nine would overflow the x87 stack if each call left something on it.
    for _ in 0..9 {
        let args = [host, Value::Ptr(seen.add(4 * t.size()).cast())];
        let result =
            call(&mut guest, &format!("give_{case}"), (&[Type::POINTER; 2], Type::VOID), &args);
        assert_eq!(result.unwrap(), Void);
        assert_eq!([0, 1, 2, 3, 4].map(|at| see(&guest, at)), [one, two, two, one, two], "{case}");
    }

    // That shows only that the two directions agree with each other, so now start from bytes.
    let (a, b) = (Bytes(one), Bytes(two));
    let args =
        [Signed(1), b, Float(2.5), a, a, b, a, Unsigned(3), Float(4.5), Value::Ptr(seen.cast())];
    guest.call_dynamic(take, &Prototype::new(&types, &t).unwrap(), args, &mut [0; 64]).unwrap();
    assert_eq!([0, 1, 2, 3, 4].map(|at| see(&guest, at)), [two, one, one, two, one], "{case}");
}

#[test]
fn scalars() {
    agrees("i8", Type::I8, 0..0);
    agrees("u16", Type::U16, 0..0);
    agrees("i32", Type::I32, 0..0);
    agrees("u64", Type::U64, 0..0);
    agrees("i128", Type::INT128, 0..0);
    agrees("boolean", Type::BOOL, 0..0);
    agrees("f32", Type::F32, 0..0);
    agrees("f64", Type::F64, 0..0);
    agrees("f80", Type::LONG_DOUBLE, size_of::<LongDouble>()..16);
}

#[test]
fn structs_by_value() {
    let of = |fields: &[Type]| Type::structure(fields).unwrap();
    let shared = of(&[Type::I32, Type::F32]);
    agrees("complex_double", of(&[Type::F64; 2]), 0..0);
    agrees("bytes", of(&[Type::I8; 3]), 0..0);
    agrees("longs", of(&[Type::I64; 2]), 0..0);
    agrees("floats", of(&[Type::F32; 3]), 0..0);
    agrees("shared", shared, 0..0);
    agrees("double_int", of(&[Type::F64, Type::I32]), 12..16);
    agrees("short_double", of(&[Type::I16, Type::F64]), 2..8);
    agrees("nested", of(&[shared, Type::F32.array(2).unwrap()]), 0..0);
    agrees("large", of(&[Type::I8, Type::I64.array(3).unwrap(), Type::F64]), 1..8);
    agrees("extended", of(&[Type::LONG_DOUBLE]), size_of::<LongDouble>()..16);
    agrees("aligned", of(&[Type::I8, Type::INT128]), 1..16);
}

#[test]
fn numbers_are_converted_as_c_does() {
    let mut guest = Guest::basic();
    let mut abs =
        |argument, result, arg| call(&mut guest, "labs", (&[argument], result), &[arg]).unwrap();
    assert_eq!(abs(Type::I8, Type::I64, Unsigned(0x1fb)), Signed(5));
    assert_eq!(abs(Type::U8, Type::U64, Signed(-5)), Unsigned(251));
    assert_eq!(abs(Type::BOOL, Type::I64, Signed(256)), Signed(1));
    assert_eq!(abs(Type::I64, Type::I16, Signed(0x1_fffe)), Signed(-2));
    let types = (&[Type::F64, Type::I32][..], Type::F64);
    assert_eq!(call(&mut guest, "ldexp", types, &[Signed(-3), Signed(2)]).unwrap(), Float(-12.));
}

#[test]
fn variadic_functions_with_as_many_arguments_as_c_allows() {
    let mut guest = Guest::of(&IMAGE);
    let kinds = Value::Ptr(guest.copy_in_c_string("di".repeat(63)).unwrap().cast());
    let types = [vec![Type::POINTER], [Type::F64, Type::I32].repeat(63)].concat();
    let args: Vec<_> = [kinds].into_iter().chain((1..127).map(Signed)).collect();
    let expected = (1..127).map(|n| f64::from(n * n)).sum();
    assert_eq!(call(&mut guest, "weigh", (&types, Type::F64), &args).unwrap(), Float(expected));

    let many = Prototype::new(&[Type::I32, Type::F64].repeat(10), &Type::F64).unwrap();
    let host = guest.callback_dynamic(&many, |_, args, _| {
        let pairs = (0..10).flat_map(|n| [Signed(2 * n + 1), Float(2. * n as f64 + 2.)]);
        assert_eq!(args, pairs.collect::<Vec<_>>());
        Ok(Float(0.5))
    });
    let args = [Value::Ptr(host.unwrap())];
    assert_eq!(
        call(&mut guest, "give_many", (&[Type::POINTER], Type::F64), &args).unwrap(),
        Float(0.5)
    );
}

#[test]
fn pointers_go_stale_however_they_were_made() {
    let (mut guest, other) = (Guest::basic(), Guest::basic());
    let (strdup, strlen) =
        ((&[Type::POINTER][..], Type::POINTER), (&[Type::POINTER][..], Type::U64));
    let text = guest.copy_in_c_string("four").unwrap();
    let Ok(Value::Ptr(copy)) = call(&mut guest, "strdup", strdup, &[Value::Ptr(text.cast())])
    else {
        panic!("strdup gave no pointer");
    };
    let pointers =
        [copy, Ptr::from_raw(copy.to_raw()), guest.pointer(guest.address(copy).unwrap())];
    for ptr in pointers {
        assert_eq!(call(&mut guest, "strlen", strlen, &[Value::Ptr(ptr)]).unwrap(), Unsigned(4));
        fails(other.address(ptr), ErrorKind::BadPointer, "another domain");
    }
    fails(call(&mut guest, "strlen", strlen, &[Signed(0)]), ErrorKind::BadRead, "0x0");
    for ptr in pointers {
        let stale = call(&mut guest, "strlen", strlen, &[Value::Ptr(ptr)]);
        fails(stale, ErrorKind::BadPointer, "in argument 1: the pointer");
    }
}

#[test]
fn what_does_not_fit_the_signature_is_refused_and_nothing_is_lost() {
    use ErrorKind::InvalidInput;
    let mut guest = Guest::basic();
    guest.count();
    let pair = Type::structure(&[Type::I64; 2]).unwrap();
    let mut refused =
        |types, args, words| fails(call(&mut guest, "labs", types, args), InvalidInput, words);
    refused((&[Type::I64], Type::I64), &[], "has 1 arguments, but got 0");
    refused((&[Type::I64], Type::I64), &[Float(1.)], "int64_t here, but got a floating-point");
    refused((&[Type::POINTER], Type::I64), &[Signed(8)], "a pointer here, but got an integer");
    refused((&[Type::I32], Type::I64), &[Bytes(&[0; 3])], "but got 3 bytes");
    refused((&[], pair), &[], "takes 16 bytes, but has room for 0");
    refused((&[Type::VOID], Type::I64), &[Void], "void");
    refused((&[Type::I8; 128], Type::I64), &[], "at most 127");
    fails(Type::I64.array(usize::MAX), InvalidInput, "1 MiB");
    fails(Type::structure(&[Type::U8.array(1 << 20).unwrap(); 2]), InvalidInput, "1 MiB");
    assert_eq!(guest.count(), 2);

    let unary = Prototype::new(&[Type::I64], &Type::I64).unwrap();
    let host = Value::Ptr(guest.callback_dynamic(&unary, |_, _, _| Ok(Void)).unwrap());
    let applied =
        call(&mut guest, "apply", (&[Type::POINTER, Type::I64], Type::I64), &[host, Signed(1)]);
    fails(applied, ErrorKind::Callback, "in the result");
}
