use std::fmt::Debug;

use cofferdam_runtime::arch::{Registers, Returned};

use super::*;
use crate::value::signature::Marshal;
use crate::{CType, Error, ErrorKind, Signature};

const SP: u64 = 0x7000;

/// Asserts where `args` go, and that a callback finds them there.
#[track_caller]
fn assert_passed<S: Signature>(args: S::Args, integer: &[u64], vector: &[u128], stack: &[u64])
where
    S::Args: PartialEq + Debug,
{
    let (mut registers, mut bytes) = (Registers::default(), vec![0; S::STACK_BYTES]);
    S::pack(args, &provenance(), SP, &mut registers, &mut bytes).unwrap();

    let mut expected = Registers::default();
    expected.integer[..integer.len()].copy_from_slice(integer);
    expected.vector[..vector.len()].copy_from_slice(vector);
    assert_eq!(registers, expected);
    assert_eq!(bytes, bytemuck::cast_slice::<u64, u8>(stack));

    let read = |address: u64, into: &mut [u8]| {
        into.copy_from_slice(&bytes[(address - SP) as usize..][..into.len()]);
        Ok(())
    };
    let received = S::receive(&registers, &bytes[..S::ARGUMENT_BYTES], &provenance(), read);
    assert_eq!(received.unwrap(), args);
}

/// Asserts how `value` is returned, in both directions.
#[track_caller]
fn assert_returned<T: CType + PartialEq + Debug>(value: T, integer: [u64; 2], vector: [u128; 4]) {
    let no_write = |_, _: &[u8]| panic!("the result belongs in registers");
    let returned = <fn() -> T>::answer(value, &Registers::default(), &provenance(), no_write);
    assert_eq!(returned.unwrap(), Returned { integer, vector });
    assert_eq!(<fn() -> T>::unpack(&Returned { integer, vector }, &[], &provenance()), value);
}

fn float(value: f32) -> u128 {
    value.to_bits().into()
}

fn double(value: f64) -> u128 {
    value.to_bits().into()
}

fn quad(bits: u128) -> LongDouble {
    LongDouble::from_le_bytes(bits.to_le_bytes())
}

const ONE: u128 = 0x3fff << 112;

#[test]
fn only_floats_of_one_size_go_in_vector_registers() {
    let inner = IntFloat { a: 7, b: 0.0 };
    assert_passed::<fn(Floats, DoubleInt, Straddling, Extended, f64)>(
        (
            Floats { values: [1.0, 2.0, 3.0] },
            DoubleInt { a: 4.0, b: 5 },
            Straddling { first: 0.0, inner },
            Extended { value: quad(ONE) },
            8.0,
        ),
        &[4f64.to_bits(), 5, 7 << 32, 0],
        &[float(1.0), float(2.0), float(3.0), ONE, double(8.0)],
        &[],
    );
}

#[test]
fn a_value_that_does_not_fit_closes_its_kind_of_register() {
    assert_passed::<
        fn([f64; 4], [f64; 3], [f32; 2], f64, [i64; 2], [i64; 2], [i64; 2], u8, Longs, u8),
    >(
        ([0.0; 4], [0.0; 3], [1.0, 0.0], 2.0, [1, 2], [3, 4], [5, 6], 7, Longs { a: 8, b: 9 }, 10),
        &[1, 2, 3, 4, 5, 6, 7],
        &[],
        &[1f32.to_bits().into(), 2f64.to_bits(), 8, 9, 10, 0],
    );
}

#[test]
fn wide_values_start_at_an_even_register_or_word() {
    assert_passed::<fn(i64, i128, u8, Flexible, u8, i128)>(
        (1, 2, 3, Flexible { length: 4, items: [] }, 5, 6),
        &[1, 0, 2, 0, 3, 0, 4, 0],
        &[],
        &[5, 0, 6, 0],
    );
}

#[test]
fn large_arguments_are_copied_and_pointed_to() {
    assert_passed::<fn(Large, [f32; 5], i128, i128, i128, Large)>(
        (Large { values: [1, 2, 3] }, [0.0; 5], 4, 5, 6, Large { values: [7, 8, 9] }),
        &[SP + 16, SP + 48, 4, 0, 5, 0, 6, 0],
        &[],
        &[SP + 80, 0, 1, 2, 3, 0, 0, 0, 0, 0, 7, 8, 9, 0],
    );
    let unreadable = |_, _: &mut [u8]| Err(Error::new(ErrorKind::BadPointer, "unmapped"));
    let received = <fn(Large)>::receive(&Registers::default(), &[], &provenance(), unreadable);
    assert_eq!(received.unwrap_err().kind(), ErrorKind::BadPointer);
}

#[test]
fn only_the_declared_bits_of_an_incoming_value_count() {
    let registers = Registers {
        integer: [0xdead_beef_ffff_ff00; 8],
        vector: [u128::MAX << 32; 8],
        result_address: 0,
    };
    let args = <fn(bool, i16, f32)>::receive(&registers, &[], &provenance(), no_read);
    assert_eq!(args.unwrap(), (false, -256, 0.0));
}

#[test]
fn small_results_come_in_registers() {
    assert_returned((), [0; 2], [0; 4]);
    assert_returned(1_u128 | 2 << 64, [1, 2], [0; 4]);
    assert_returned(DoubleInt { a: 1.0, b: 2 }, [1f64.to_bits(), 2], [0; 4]);
    assert_returned([1f32, 2.0], [0; 2], [float(1.0), float(2.0), 0, 0]);
    assert_returned([1, 2, 3, 4].map(quad), [0; 2], [1, 2, 3, 4]);
}

#[test]
fn a_large_result_goes_through_x8() {
    type S = fn(i64) -> Large;
    let (mut registers, mut stack) = (Registers::default(), [0; S::STACK_BYTES]);
    S::pack((1,), &provenance(), SP, &mut registers, &mut stack).unwrap();
    assert_eq!((registers.integer[0], registers.result_address), (1, SP));

    let result = Large { values: [7, 8, 9] };
    let answer = S::answer(result, &registers, &provenance(), |address, bytes| {
        assert_eq!(address, SP);
        stack[..24].copy_from_slice(bytes);
        Ok(())
    });
    assert_eq!(S::unpack(&answer.unwrap(), &stack, &provenance()), result);
}

#[test]
fn every_kind_of_double_becomes_a_long_double_exactly() {
    for (value, bits) in [
        (-0.0, 1 << 127),
        (-1.5, 0xbfff8 << 108),
        (f64::MAX, 0x43fe_ffff_ffff_ffff_f << 60),
        (f64::from_bits(3), 0x3bce8 << 108),
        (f64::INFINITY, 0x7fff << 112),
    ] {
        assert_eq!(LongDouble::from(value), quad(bits));
        assert_eq!(quad(bits).to_f64().to_bits(), value.to_bits());
    }
}

#[test]
fn the_last_bit_of_a_long_double_counts_when_it_is_narrowed() {
    assert_eq!(quad(ONE | 1 << 59).to_f64(), 1.0);
    assert_eq!(quad(ONE | 1 << 59 | 1).to_f64(), 1.0 + f64::EPSILON);
    assert!(quad(0x7fff << 112 | 1).to_f64().is_nan());
}
