use std::borrow::Cow;

use super::*;
use crate::value::{encode_slice, read_value, read_vec, write_value};
use crate::{CType, ErrorKind, Result, field};

fn encoded<T: CType>(value: T, provenance: &Provenance) -> Result<Vec<u8>> {
    write_value(&value, provenance, |bytes| Ok(bytes.to_vec()))
}

fn from(source: &[u8]) -> impl FnOnce(&mut [u8]) -> Result<()> {
    |bytes| {
        bytes.copy_from_slice(source);
        Ok(())
    }
}

#[test]
fn sizes_and_alignments_are_those_of_c() {
    fn shape<T: CType>() -> (usize, usize) {
        (T::SIZE, T::ALIGN)
    }
    assert_eq!(shape::<ZStream>(), (112, 8));
    assert_eq!(shape::<Padded>(), (12, 4));
    assert_eq!(shape::<[DoubleInt; 3]>(), (48, 8));
    assert_eq!(shape::<Straddling>(), (12, 4));
    assert_eq!(shape::<Extended>(), (16, 16));
    assert_eq!(shape::<Flexible>(), (16, 16));
}

#[test]
fn derived_pointers_have_c_offsets_and_keep_their_epoch() {
    let stream = Ptr::<ZStream>::new(0x1000, Epoch::fresh());
    let adler: Ptr<u64> = field!(stream, ZStream, adler);
    assert_eq!((adler.address(), adler.epoch()), (0x1000 + 96, stream.epoch()));
    assert_eq!(field!(stream, ZStream, avail_out).address(), 0x1000 + 32);
    assert_eq!(stream.add(2).address(), 0x1000 + 224);
    assert_eq!(stream.add(usize::MAX).address(), 0x1000 - 112);
}

#[test]
fn a_pointer_to_anything_is_copy_send_and_sync() {
    fn size<T: Copy + Send + Sync + CType>() -> usize {
        T::SIZE
    }
    assert_eq!(size::<Ptr<std::rc::Rc<String>>>(), 8);
}

#[test]
fn padding_is_written_as_zeros_and_ignored_when_read() {
    let value: Padded = read_value(&provenance(), from(&[0xff; 12])).unwrap();
    assert_eq!(value, Padded { tag: -1, wide: -1, last: -1 });
    let expected = [0xff, 0, 0, 0, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0, 0];
    assert_eq!(encoded(value, &provenance()).unwrap(), expected);
    assert_eq!(encode_slice(&[value; 2], &provenance()).unwrap(), expected.repeat(2));
}

#[test]
fn values_of_any_size_survive_a_round_trip() {
    let value: [u32; 1000] = std::array::from_fn(|index| index as u32);
    let bytes = encoded(value, &provenance()).unwrap();
    assert_eq!(read_value::<[u32; 1000]>(&provenance(), from(&bytes)).unwrap(), value);

    let values = [DoubleInt { a: 1.0, b: 2 }, DoubleInt { a: 3.0, b: 4 }];
    let bytes = encode_slice(&values, &provenance()).unwrap();
    assert_eq!(read_vec::<DoubleInt>(2, &provenance(), from(&bytes)).unwrap(), values);
}

#[test]
fn any_byte_is_a_bool() {
    let flags = read_vec::<bool>(4, &provenance(), from(&[0, 1, 2, 0xff])).unwrap();
    assert_eq!(flags, [false, true, true, true]);
}

#[test]
fn plain_numbers_are_not_copied_twice() {
    assert!(matches!(encode_slice(&[1.0_f32], &provenance()), Ok(Cow::Borrowed(_))));
    assert!(matches!(encode_slice(&[[1_u8; 4]], &provenance()), Ok(Cow::Borrowed(_))));

    let mut filled = std::ptr::null();
    let values = read_vec::<u16>(2, &provenance(), |bytes| {
        filled = bytes.as_ptr();
        from(&[1, 0, 0, 1])(bytes)
    });
    let values = values.unwrap();
    assert_eq!(values, [1, 256]);
    assert_eq!(values.as_ptr().cast(), filled);
}

#[test]
fn an_impossible_count_is_an_error() {
    fn kind<T: CType>(count: usize) -> Option<ErrorKind> {
        read_vec::<T>(count, &provenance(), |_| Ok(())).err().map(|error| error.kind())
    }
    assert_eq!(kind::<u8>((4 << 30) + 1), Some(ErrorKind::InvalidInput));
    assert_eq!(kind::<ZStream>(usize::MAX), Some(ErrorKind::InvalidInput));
    assert_eq!(kind::<()>(usize::MAX), Some(ErrorKind::InvalidInput));
    assert_eq!(kind::<ZStream>(0), None);
}

#[test]
fn only_live_epochs_are_encoded_at_any_depth() {
    let [current, inherited, stale] = [(); 3].map(|()| Epoch::fresh());
    let provenance = Provenance { current, inherited: &[inherited.into()], shift: 0 };
    let streams = |epoch| [ZStream { zfree: Function::new(0x1234, epoch), ..ZStream::default() }];
    for epoch in [current, inherited, Epoch::ANY, Epoch::REGION] {
        assert_eq!(encoded(streams(epoch), &provenance).unwrap()[72..74], [0x34, 0x12]);
    }

    let error = encode_slice(&[streams(stale)], &provenance).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadPointer);
    assert!(error.to_string().contains("0x1234 is from before a rollback"), "{error}");
}

#[test]
fn decoding_stamps_every_pointer_but_null() {
    let provenance = provenance();
    let bytes = encoded([0_u64, 8], &provenance).unwrap();
    let pointers: [Function<fn()>; 2] = read_value(&provenance, from(&bytes)).unwrap();
    assert_eq!(pointers.map(Function::epoch), [Epoch::ANY, provenance.current]);
}
