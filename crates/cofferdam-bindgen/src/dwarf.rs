//! Reading types from the compiler's debugging information.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use gimli::{AttributeValue, DwAt, EndianSlice, LittleEndian, Result, constants as dw};

use crate::model::{Basic, Enum, Member, Record, Signature, Type, TypeId, Types, VOID};

type Reader<'a> = EndianSlice<'a, LittleEndian>;
type Unit<'a> = gimli::UnitRef<'a, Reader<'a>>;

pub struct Described {
    pub types: Types,
    /// Where each type with a name, or with values, is declared.
    pub files: Vec<(TypeId, PathBuf)>,
    pub variables: HashMap<String, TypeId>,
}

pub fn read<'a>(section: impl Fn(&str) -> &'a [u8]) -> Result<Described> {
    let load =
        |id: gimli::SectionId| Result::Ok(EndianSlice::new(section(id.name()), LittleEndian));
    let dwarf = gimli::Dwarf::load(load)?;
    let unit = dwarf.unit(dwarf.units().next()?.ok_or(gimli::Error::MissingUnitDie)?)?;
    let unit = unit.unit_ref(&dwarf);
    let root = Entry::read(unit, unit.entries_tree(None)?.root()?)?;

    let (types, files, variables) = (Types(BTreeMap::new()), Vec::new(), HashMap::new());
    let mut described = Described { types, files, variables };
    for entry in &root.children {
        match (entry.tag, &entry.name) {
            (dw::DW_TAG_variable, Some(name)) if entry.target != VOID => {
                described.variables.insert(name.clone(), entry.target);
            }
            _ => described.files.extend(file_of(unit, entry)?.map(|file| (entry.id, file))),
        }
        entry.add_types_to(&mut described.types);
    }
    described.files.retain(|(id, _)| described.types.0.contains_key(id));
    Ok(described)
}

fn file_of(unit: Unit<'_>, entry: &Entry) -> Result<Option<PathBuf>> {
    let Some(program) = &unit.line_program else { return Ok(None) };
    let Some(file) = entry.number(dw::DW_AT_decl_file).and_then(|n| program.header().file(n))
    else {
        return Ok(None);
    };
    let parts = file.directory(program.header()).into_iter().chain([file.path_name()]);
    let parts = parts.map(|part| Ok(unit.attr_string(part)?.to_string_lossy().into_owned()));
    parts.collect::<Result<_>>().map(Some)
}

/// One node of the tree, with the attributes that matter here.
struct Entry {
    id: TypeId,
    tag: gimli::DwTag,
    name: Option<String>,
    /// The entry's `DW_AT_type`.
    target: TypeId,
    numbers: Vec<(DwAt, i128)>,
    children: Vec<Entry>,
}

impl Entry {
    fn read<'a>(unit: Unit<'a>, node: gimli::EntriesTreeNode<Reader<'a>>) -> Result<Self> {
        let (id, tag) = (node.entry().offset().0, node.entry().tag());
        let mut entry =
            Self { id, tag, name: None, target: VOID, numbers: vec![], children: vec![] };
        let mut attributes = node.entry().attrs();
        while let Some(attribute) = attributes.next()? {
            match (attribute.name(), attribute.raw_value()) {
                (dw::DW_AT_name, _) => {
                    entry.name =
                        Some(unit.attr_string(attribute.value())?.to_string_lossy().into());
                }
                (dw::DW_AT_type, AttributeValue::UnitRef(offset)) => entry.target = offset.0,
                (name, AttributeValue::Flag(flag)) => entry.numbers.push((name, flag.into())),
                (name, AttributeValue::Sdata(number)) => entry.numbers.push((name, number.into())),
                (name, value) => {
                    entry.numbers.extend(value.udata_value().map(|n| (name, n.into())))
                }
            }
        }
        let mut children = node.children();
        while let Some(child) = children.next()? {
            entry.children.push(Self::read(unit, child)?);
        }
        Ok(entry)
    }

    fn signed_number(&self, attribute: DwAt) -> Option<i128> {
        self.numbers.iter().find(|(name, _)| *name == attribute).map(|(_, number)| *number)
    }

    fn number(&self, attribute: DwAt) -> Option<u64> {
        self.signed_number(attribute).map(|number| number as u64)
    }

    fn each(&self, tag: gimli::DwTag) -> impl Iterator<Item = &Self> {
        self.children.iter().filter(move |child| child.tag == tag)
    }

    fn add_types_to(&self, types: &mut Types) {
        types.0.extend(self.as_type().map(|found| (self.id, found)));
        self.children.iter().for_each(|child| child.add_types_to(types));
    }

    fn as_type(&self) -> Option<Type> {
        Some(match self.tag {
            dw::DW_TAG_base_type => match self.basic() {
                // gcc and clang both give complex types names that are not valid C.
                basic @ Basic::Complex { .. } => Type::Basic(basic.in_c(), basic),
                basic => Type::Basic(self.name.clone()?, basic),
            },
            dw::DW_TAG_pointer_type => Type::Pointer(self.target),
            dw::DW_TAG_const_type => Type::Qualified("const", self.target),
            dw::DW_TAG_volatile_type => Type::Qualified("volatile", self.target),
            dw::DW_TAG_restrict_type => Type::Qualified("__restrict", self.target),
            dw::DW_TAG_atomic_type => Type::Qualified("_Atomic", self.target),
            dw::DW_TAG_typedef => Type::Typedef(self.name.clone()?, self.target),
            dw::DW_TAG_array_type if self.number(dw::DW_AT_GNU_vector).is_some() => {
                Type::Vector(self.target, self.lengths().iter().product())
            }
            dw::DW_TAG_array_type => Type::Array(self.target, self.lengths()),
            dw::DW_TAG_subroutine_type => Type::Function(self.signature()),
            dw::DW_TAG_enumeration_type => Type::Enum(self.enumeration()),
            dw::DW_TAG_structure_type | dw::DW_TAG_union_type => Type::Record(self.record()),
            _ => return None,
        })
    }

    fn basic(&self) -> Basic {
        let size = self.number(dw::DW_AT_byte_size).unwrap_or(0);
        let encoding = gimli::DwAte(self.number(dw::DW_AT_encoding).unwrap_or(0) as u8);
        let is_signed = matches!(encoding, dw::DW_ATE_signed | dw::DW_ATE_signed_char);
        let is_unsigned = matches!(encoding, dw::DW_ATE_unsigned | dw::DW_ATE_unsigned_char);
        match (self.name.as_deref(), encoding, size) {
            (Some("char"), ..) => Basic::Char { is_signed },
            (Some("long double"), _, 16) => Basic::LongDouble,
            // Only the name tells the largest from a complex `_Float128`.
            (_, dw::DW_ATE_complex_float, 8 | 16) | (Some("complex long double"), _, 32) => {
                Basic::Complex { size }
            }
            (_, dw::DW_ATE_boolean, 1) => Basic::Bool,
            (_, dw::DW_ATE_float, 4 | 8) => Basic::Float { size },
            (_, _, 1 | 2 | 4 | 8 | 16) if is_signed || is_unsigned => {
                Basic::Integer { size, is_signed }
            }
            _ => Basic::Exotic { size },
        }
    }

    fn lengths(&self) -> Vec<u64> {
        let length = |range: &Self| {
            let past_last = range.number(dw::DW_AT_upper_bound).map(|last| last.wrapping_add(1));
            range.number(dw::DW_AT_count).or(past_last).unwrap_or(0)
        };
        self.each(dw::DW_TAG_subrange_type).map(length).collect()
    }

    fn signature(&self) -> Signature {
        let parameters: Vec<_> =
            self.each(dw::DW_TAG_formal_parameter).map(|it| it.target).collect();
        // `f()` says nothing of its parameters, and almost always means that there are none.
        let is_variadic =
            !parameters.is_empty() && self.each(dw::DW_TAG_unspecified_parameters).next().is_some();
        Signature { result: self.target, parameters, is_variadic }
    }

    fn enumeration(&self) -> Enum {
        let value = |it: &Self| Some((it.name.clone()?, it.signed_number(dw::DW_AT_const_value)?));
        let values: Vec<_> = self.each(dw::DW_TAG_enumerator).filter_map(value).collect();
        let size = self.number(dw::DW_AT_byte_size).unwrap_or(4);
        let is_signed = values.iter().any(|(_, value)| *value < 0);
        Enum { tag: self.name.clone(), integer: Basic::Integer { size, is_signed }, values }
    }

    fn record(&self) -> Record {
        let member = |member: &Self| Member {
            name: member.name.clone(),
            of_type: member.target,
            offset: match member.number(dw::DW_AT_bit_size) {
                Some(_) => None,
                None => member.number(dw::DW_AT_data_member_location).or(Some(0)),
            },
        };
        let all = self.children.iter().chain([self]);
        Record {
            tag: self.name.clone(),
            is_union: self.tag == dw::DW_TAG_union_type,
            size: self.number(dw::DW_AT_byte_size),
            forced_align: all.filter_map(|entry| entry.number(dw::DW_AT_alignment)).max(),
            members: self.each(dw::DW_TAG_member).map(member).collect(),
        }
    }
}
