use std::fmt::Debug;

use cofferdam_runtime::arch::{Registers, Returned};

use crate::value::signature::Marshal;
use crate::value::tests::*;
use crate::{CType, ErrorKind, Signature};

const STACK_ADDRESS: u64 = 0x7000;

/// Asserts where `args` go, and that a callback finds them there.
#[track_caller]
fn assert_passed<S: Signature>(args: S::Args, integer: &[u64], vector: &[u64], stack: &[u64])
where
    S::Args: PartialEq + Debug,
{
    let (registers, bytes) = assert_packed::<S>(args, integer, vector, stack);
    assert_eq!(
        S::receive(&registers, &bytes[..S::ARGUMENT_BYTES], &provenance(), no_read).unwrap(),
        args
    );
}

#[track_caller]
fn assert_packed<S: Signature>(
    args: S::Args,
    integer: &[u64],
    vector: &[u64],
    stack: &[u64],
) -> (Registers, Vec<u8>) {
    let (mut registers, mut bytes) = (Registers::default(), vec![0; S::STACK_BYTES]);
    S::pack(args, &provenance(), STACK_ADDRESS, &mut registers, &mut bytes).unwrap();

    let mut expected = Registers { vector_count: vector.len() as u64, ..Registers::default() };
    expected.integer[..integer.len()].copy_from_slice(integer);
    expected.vector[..vector.len()].copy_from_slice(vector);
    assert_eq!(registers, expected);
    assert_eq!(&bytes[..S::ARGUMENT_BYTES], bytemuck::cast_slice::<u64, u8>(stack));
    assert_eq!(S::STACK_BYTES % 16, 0);
    (registers, bytes)
}

/// Asserts that `value` is returned as `expected`, in both directions.
#[track_caller]
fn assert_returned<T: CType + PartialEq + Debug>(value: T, expected: Returned) {
    let no_write = |_, _: &[u8]| panic!("the result belongs in registers");
    let returned = <fn() -> T>::answer(value, &Registers::default(), &provenance(), no_write);
    assert_eq!(returned.unwrap(), expected);
    assert_eq!(<fn() -> T>::unpack(&expected, &[], &provenance()), value);
    assert_eq!(<fn() -> T>::RETURNS_X87, expected.x87[0].is_some());
    assert_eq!((<fn() -> T>::STACK_BYTES, <fn() -> T>::RESULT_OFFSET), (0, None));
}

fn returned(integer: [u64; 2], vector: [u64; 2]) -> Returned {
    Returned { integer, vector, x87: [None; 2] }
}

fn float(value: f32) -> u64 {
    value.to_bits().into()
}

fn double(value: f64) -> u64 {
    value.to_bits()
}

#[test]
fn scalars_fill_each_kind_of_register_in_order() {
    assert_passed::<fn()>((), &[], &[], &[]);
    assert_passed::<fn(u64, f32, Ptr<u8>, f64, bool)>(
        (1, 2.0, Ptr::at(3), 4.0, true),
        &[1, 3, 1],
        &[float(2.0), double(4.0)],
        &[],
    );
}

#[test]
fn small_integers_are_extended_in_registers_and_on_the_stack() {
    assert_passed::<fn(i8, u8, i16, u16, i32, u32, i8, u16)>(
        (-1, 0xff, -1, 0xffff, -1, u32::MAX, -1, 0xffff),
        &[u64::MAX, 0xff, u64::MAX, 0xffff, u64::MAX, 0xffff_ffff],
        &[],
        &[u64::MAX, 0xffff],
    );
}

#[test]
fn only_the_declared_bits_of_an_incoming_value_count() {
    let registers = Registers { integer: [0xdead_beef_ffff_ff00; 6], ..Registers::default() };
    let args = <fn(bool, u8, i16, u32)>::receive(&registers, &[], &provenance(), no_read).unwrap();
    assert_eq!(args, (false, 0, -256, 0xffff_ff00));
    assert!(<fn() -> bool>::unpack(&returned([2, 0], [0; 2]), &[], &provenance()));
}

#[test]
#[rustfmt::skip]
fn twenty_arguments_spill_in_order() {
    type Twenty = fn(
        i32, f64, i32, f64, i32, f64, i32, f64, i32, f64,
        i32, f64, i32, f64, i32, f64, i32, f64, i32, f32,
    );
    let (registers, stack) = assert_packed::<Twenty>(
        (0, 0., 1, 1., 2, 2., 3, 3., 4, 4., 5, 5., 6, 6., 7, 7., 8, 8., 9, 9.),
        &[0, 1, 2, 3, 4, 5],
        &[0., 1., 2., 3., 4., 5., 6., 7.].map(double),
        &[6, 7, 8, double(8.), 9, float(9.)],
    );
    let (.., ninth, last_integer, last) = Twenty::receive(&registers, &stack, &provenance(), no_read).unwrap();
    assert_eq!((ninth, last_integer, last), (8., 9, 9.));
}

#[test]
fn small_structs_are_split_by_eightbyte() {
    let inner = IntFloat { a: 7, b: 8.0 };
    assert_passed::<fn(Floats, DoubleInt, IntFloat, Straddling)>(
        (
            Floats { values: [1.0, 2.0, 3.0] },
            DoubleInt { a: 4.0, b: -5 },
            inner,
            Straddling { first: 6.0, inner },
        ),
        &[0xffff_fffb, 7 | float(8.0) << 32, float(6.0) | 7 << 32],
        &[float(1.0) | float(2.0) << 32, float(3.0), double(4.0), float(8.0)],
        &[],
    );
}

#[test]
fn an_eightbyte_of_padding_takes_no_register() {
    assert_passed::<fn(Flexible, i64)>((Flexible { length: 1, items: [] }, 2), &[1, 2], &[], &[]);
}

#[test]
fn a_struct_that_does_not_fit_goes_to_the_stack_and_leaves_its_registers() {
    assert_passed::<fn(i64, i64, i64, i64, i64, Longs, i64, DoubleInt, f64)>(
        (1, 2, 3, 4, 5, Longs { a: 6, b: 7 }, 8, DoubleInt { a: 9.0, b: 10 }, 11.0),
        &[1, 2, 3, 4, 5, 8],
        &[double(11.0)],
        &[6, 7, double(9.0), 10],
    );
}

#[test]
fn wide_values_are_aligned_on_the_stack_but_not_in_registers() {
    let one = LongDouble::from(1.0);
    assert_passed::<fn(i64, i128, i128, Large, i128, i64, i64, LongDouble, Extended)>(
        (1, 2, 3, Large { values: [4, 5, 6] }, 7, 8, 9, one, Extended { value: one }),
        &[1, 2, 0, 3, 0, 8],
        &[],
        &[4, 5, 6, 0, 7, 0, 9, 0, 1 << 63, 0x3fff, 1 << 63, 0x3fff],
    );
}

#[test]
fn small_results_come_in_registers() {
    assert_returned((), Returned::default());
    assert_returned(-2_i8, returned([-2_i64 as u64, 0], [0; 2]));
    assert_returned(1_u128 | 2 << 64, returned([1, 2], [0; 2]));
    assert_returned(DoubleInt { a: 1.0, b: 2 }, returned([2, 0], [double(1.0), 0]));
    assert_returned(
        Floats { values: [1.0, 2.0, 3.0] },
        returned([0; 2], [float(1.0) | float(2.0) << 32, float(3.0)]),
    );
}

#[test]
fn a_long_double_is_returned_on_the_x87_stack_even_inside_a_struct() {
    let value = LongDouble::from(1.5);
    let expected = Returned { x87: [Some(value.to_le_bytes()), None], ..Returned::default() };
    assert_returned(value, expected);
    assert_returned(Extended { value }, expected);

    let missing = <fn() -> LongDouble>::unpack(&Returned::default(), &[], &provenance());
    assert!(missing.to_f64().is_nan());
}

#[test]
fn a_large_result_goes_through_a_hidden_pointer() {
    type S = fn(i64, i64, i64, i64, i64, i64) -> Large;
    assert_eq!((S::ARGUMENT_BYTES, S::RESULT_OFFSET, S::STACK_BYTES), (8, Some(16), 48));
    let room = STACK_ADDRESS + 16;
    let (registers, mut stack) =
        assert_packed::<S>((1, 2, 3, 4, 5, 6), &[room, 1, 2, 3, 4, 5], &[], &[6]);
    assert_eq!(
        S::receive(&registers, &stack[..8], &provenance(), no_read).unwrap(),
        (1, 2, 3, 4, 5, 6)
    );

    let result = Large { values: [7, 8, 9] };
    let answer = S::answer(result, &registers, &provenance(), |address, bytes| {
        assert_eq!(address, room);
        stack[16..40].copy_from_slice(bytes);
        Ok(())
    });
    assert_eq!(answer.unwrap(), returned([room, 0], [0; 2]));
    assert_eq!(S::unpack(&Returned::default(), &stack, &provenance()), result);
}

#[test]
fn a_stale_pointer_is_neither_passed_nor_returned() {
    let stale = Ptr::<u8>::new(0x1000, Epoch::fresh());
    let mut registers = Registers::default();
    let packed = <fn(Ptr<u8>)>::pack((stale,), &provenance(), 0, &mut registers, &mut []);
    assert_eq!(packed.unwrap_err().kind(), ErrorKind::BadPointer);

    let stream = ZStream { msg: stale, ..ZStream::default() };
    let answer = <fn() -> ZStream>::answer(stream, &registers, &provenance(), |_, _| Ok(()));
    assert_eq!(answer.unwrap_err().kind(), ErrorKind::BadPointer);
}
