//! The size, alignment and register classes of C types.

/// The largest value that can travel in registers: two eightbytes.
pub(super) const REGISTER_BYTES: usize = 16;

/// The kind of register that part of a value travels in.
///
/// Where two classes share an eightbyte, the one that is listed later wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Padding,
    Vector,
    Integer,
    LongDouble,
    /// No register suits all the members of a union.
    Memory,
}

impl Class {
    const fn max(self, other: Self) -> Self {
        if other as u8 > self as u8 { other } else { self }
    }

    /// System V's rule for an eightbyte that two members of a union share.
    const fn shared_with(self, other: Self) -> Self {
        match (self, other) {
            (Self::LongDouble, Self::Integer) | (Self::Integer, Self::LongDouble) => Self::Integer,
            (Self::LongDouble, Self::Vector) | (Self::Vector, Self::LongDouble) => Self::Memory,
            _ => self.max(other),
        }
    }
}

/// All that the calling convention needs to know about a type.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub(super) size: usize,
    pub(super) align: usize,
    /// True for a bare signed integer, which is sign-extended to fill its eightbyte.
    pub(super) signed: bool,
    /// True for a bare `_Complex`, which may not come back as a struct of its parts would.
    pub(super) is_complex: bool,
    /// A class for each byte, not each eightbyte, because a nested struct may straddle two.
    pub(super) classes: [Class; REGISTER_BYTES],
    /// The size of the type's scalars, if they are all floating-point numbers of one size.
    pub(super) float_size: Option<usize>,
}

impl Layout {
    pub(super) const VOID: Self = Self {
        size: 0,
        align: 1,
        signed: false,
        is_complex: false,
        classes: [Class::Padding; REGISTER_BYTES],
        float_size: None,
    };

    /// A scalar, which is aligned to its size.
    pub(super) const fn scalar(size: usize, class: Class) -> Self {
        let mut layout = Self { size, align: size, ..Self::VOID };
        if matches!(class, Class::Vector | Class::LongDouble) {
            layout.float_size = Some(size);
        }
        let mut byte = 0;
        while byte < size {
            layout.classes[byte] = class;
            byte += 1;
        }
        layout
    }

    pub(super) const fn integer(size: usize, signed: bool) -> Self {
        Self { signed, ..Self::scalar(size, Class::Integer) }
    }

    pub(super) const fn array(element: Self, count: usize) -> Self {
        let mut layout = Self { size: element.size * count, align: element.align, ..Self::VOID };
        if count > 0 {
            layout.float_size = element.float_size;
        }
        let mut byte = 0;
        while byte < layout.size && byte < REGISTER_BYTES {
            layout.classes[byte] = element.classes[byte % element.size];
            byte += 1;
        }
        layout
    }

    pub(super) const fn complex(part: Self) -> Self {
        Self { is_complex: true, ..Self::array(part, 2) }
    }

    /// A union with these members. Their order matters, if one holds a `long double`.
    pub const fn union(mut members: &[Self]) -> Self {
        let (mut layout, mut eightbytes) = (Self::VOID, [Class::Padding; 2]);
        if let [first, ..] = members {
            layout.float_size = first.float_size;
        }
        while let [member, rest @ ..] = members {
            layout.admit(member);
            if member.size > layout.size {
                layout.size = member.size;
            }
            let [low, high] = member.eightbytes();
            eightbytes = [eightbytes[0].shared_with(low), eightbytes[1].shared_with(high)];
            let mut byte = 0;
            while byte < REGISTER_BYTES {
                layout.classes[byte] = layout.classes[byte].max(member.classes[byte]);
                byte += 1;
            }
            members = rest;
        }
        layout.size = layout.size.next_multiple_of(layout.align);
        // A `long double` fills both eightbytes wherever the union lies, and is lost if either is.
        if let [Class::LongDouble, Class::LongDouble] = layout.eightbytes() {
            layout.classes = match eightbytes {
                [Class::LongDouble, Class::LongDouble] => layout.classes,
                [Class::Integer, Class::Integer] => [Class::Integer; REGISTER_BYTES],
                _ => [Class::Memory; REGISTER_BYTES],
            };
        }
        layout
    }

    /// Takes on the alignment of a field or a member, and its kind of number.
    const fn admit(&mut self, part: &Self) {
        if !matches!((self.float_size, part.float_size), (Some(a), Some(b)) if a == b) {
            self.float_size = None;
        }
        if part.align > self.align {
            self.align = part.align;
        }
    }

    /// The class of each of the type's first two eightbytes.
    pub(super) const fn eightbytes(&self) -> [Class; 2] {
        let (mut eightbytes, mut byte) = ([Class::Padding; 2], 0);
        while byte < REGISTER_BYTES {
            eightbytes[byte / 8] = eightbytes[byte / 8].max(self.classes[byte]);
            byte += 1;
        }
        eightbytes
    }

    /// A struct with these named fields, in this order.
    pub const fn structure(mut fields: &[(&str, Self)]) -> Self {
        let mut layout = Self::VOID;
        if let [(_, first), ..] = fields {
            layout.float_size = first.float_size;
        }
        while let [(_, field), rest @ ..] = fields {
            layout.admit(field);
            let offset = field.offset_after(layout.size);
            layout.size = offset + field.size;
            let mut byte = offset;
            while byte < layout.size && byte < REGISTER_BYTES {
                layout.classes[byte] = field.classes[byte - offset];
                byte += 1;
            }
            fields = rest;
        }
        layout.size = layout.size.next_multiple_of(layout.align);
        layout
    }

    /// Where a field of this type starts, when the fields before it end at `end`.
    #[inline]
    pub(super) const fn offset_after(&self, end: usize) -> usize {
        end.next_multiple_of(self.align)
    }
}
