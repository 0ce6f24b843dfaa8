//! NumPy's `.npy` files. Public only for the `ehca` command and its scripts.

use std::fmt;
use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use half::f16;
use npyz::num_complex::Complex;
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar, TypeStr, WriteOptions, WriterBuilder};

use crate::Element;

/// NumPy's own limit.
const LONGEST_HEADER: usize = 10_000;
/// A plain array's header opens two brackets. Many more would make the parser recurse deeply.
const MAX_BRACKETS: usize = 8;
/// The size of a complex f64.
const LARGEST_VALUE: u64 = 16;

/// An array in row-major order, and in the CPU's byte order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    /// What each value is, or each part of a complex one.
    pub element: Element,
    /// Whether each value is a real part and an imaginary part.
    pub is_complex: bool,
    /// Its extents. The last runs fastest.
    pub shape: Vec<u64>,
    /// Its values.
    pub bytes: Vec<u8>,
}

fn refusal(reason: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.to_string())
}

impl Array {
    /// Reads a file whose values take at most `most` bytes. An error names the file.
    pub fn load(path: &Path, most: usize) -> io::Result<Self> {
        let read = File::open(path).and_then(|file| Self::read(file, most));
        read.map_err(|error| io::Error::new(error.kind(), format!("cannot load {path:?}: {error}")))
    }

    fn read(mut file: impl Read, most: usize) -> io::Result<Self> {
        let header = read_header(&mut file)?;
        let (element, is_complex, byte_order) = match header.dtype() {
            dtype if dtype.uses_pickled_array() => return Err(refusal("it holds Python objects")),
            DType::Plain(plain) => kind_of(&plain)?,
            _ => return Err(refusal("it holds records, and not plain numbers")),
        };
        let value_size = element.size() << u32::from(is_complex);
        let size = header.len() * value_size as u64;
        if size > most as u64 {
            return Err(refusal(format!(
                "its {size} bytes are more than the {most} that there is room for"
            )));
        }
        let mut bytes = Vec::new();
        let found = file.take(size).read_to_end(&mut bytes)?;
        if (found as u64) < size {
            return Err(refusal(format!(
                "it is cut short: it has {found} of its {size} bytes of values"
            )));
        }
        if byte_order != Endianness::of_machine() {
            bytes
                .chunks_exact_mut(element.size())
                .for_each(<[u8]>::reverse);
        }
        if header.order() == Order::Fortran {
            bytes = to_row_major(&bytes, value_size, &header);
        }
        Ok(Self {
            element,
            is_complex,
            shape: header.shape().into(),
            bytes,
        })
    }

    /// Replaces a file, which is left as it was if this fails. An error names the file.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        let replace = || {
            let path = path.canonicalize().unwrap_or(path.into());
            let old = path.metadata().ok();
            if old.as_ref().is_some_and(|old| !old.is_file()) {
                return Err(refusal("it is not a plain file"));
            }
            let folder = path.parent().filter(|it| !it.as_os_str().is_empty());
            let mut new = tempfile::Builder::new();
            let mut new = new
                .permissions(Permissions::from_mode(0o666))
                .tempfile_in(folder.unwrap_or(Path::new(".")))?;
            if let Some(old) = old {
                new.as_file().set_permissions(old.permissions())?;
            }
            self.write(BufWriter::new(&mut new))?;
            new.persist(path).map(drop).map_err(|failure| failure.error)
        };
        replace()
            .map_err(|error| io::Error::new(error.kind(), format!("cannot save {path:?}: {error}")))
    }

    fn write(&self, mut out: impl io::Write) -> io::Result<()> {
        let value_size = self.element.size() << u32::from(self.is_complex);
        let values = self
            .shape
            .iter()
            .try_fold(1, |product: u64, &extent| product.checked_mul(extent));
        if values.and_then(|count| count.checked_mul(value_size as u64))
            != Some(self.bytes.len() as u64)
        {
            return Err(refusal(format!(
                "{} bytes are not {self}",
                self.bytes.len()
            )));
        }
        macro_rules! write_as {
            ($type:ty, $values:expr) => {{
                let options = WriteOptions::<$type>::new()
                    .default_dtype()
                    .shape(&self.shape);
                let mut writer = options.writer(&mut out).begin_nd()?;
                writer.extend($values)?;
                writer.finish()?;
            }};
            (real $type:ty) => {
                write_as!(
                    $type,
                    self.bytes
                        .as_chunks()
                        .0
                        .iter()
                        .map(|&it| <$type>::from_ne_bytes(it))
                )
            };
            (complex $type:ty) => {{
                let pairs = self.bytes.as_chunks().0.as_chunks().0.iter();
                let join = |pair: &[_; 2]| {
                    Complex::new(
                        <$type>::from_ne_bytes(pair[0]),
                        <$type>::from_ne_bytes(pair[1]),
                    )
                };
                write_as!(Complex<$type>, pairs.map(join))
            }};
        }
        match (self.element, self.is_complex) {
            (Element::I32, false) => write_as!(real i32),
            (Element::U32, false) => write_as!(real u32),
            (Element::I64, false) => write_as!(real i64),
            (Element::U64, false) => write_as!(real u64),
            (Element::F16, false) => write_as!(real f16),
            (Element::F32, false) => write_as!(real f32),
            (Element::F64, false) => write_as!(real f64),
            (Element::F32, true) => write_as!(complex f32),
            (Element::F64, true) => write_as!(complex f64),
            (element, _) => return Err(refusal(format!("NumPy has no type for {element}"))),
        }
        out.flush()
    }
}

/// Its type and shape.
impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let complex = if self.is_complex { "complex " } else { "" };
        write!(f, "{complex}{} of shape {:?}", self.element, self.shape)
    }
}

/// `npyz` trusts a header's length, its nesting and the product of its numbers, so those are checked first.
fn read_header(file: &mut impl Read) -> io::Result<NpyHeader> {
    let mut start = Vec::new();
    let mut take = |count: usize| {
        let found = file.take(count as u64).read_to_end(&mut start)?;
        match (found == count, start.starts_with(b"\x93NUMPY")) {
            (_, false) if start.starts_with(b"PK") => {
                Err(refusal("it is an .npz archive: give each array a file"))
            }
            (_, false) => Err(refusal("it is not a NumPy .npy file")),
            (false, _) => Err(refusal("it is cut short in its header")),
            (true, true) => Ok(start[start.len() - count..].to_vec()),
        }
    };
    let length_size = if take(8)?[6] == 1 { 2 } else { 4 };
    let length = take(length_size)?
        .iter()
        .rev()
        .fold(0, |length, &byte| length << 8 | usize::from(byte));
    if length > LONGEST_HEADER {
        return Err(refusal(format!(
            "its header has more than {LONGEST_HEADER} bytes"
        )));
    }
    let text = take(length)?;
    if text.iter().filter(|byte| b"([{".contains(byte)).count() > MAX_BRACKETS {
        return Err(refusal("it holds records, and not plain numbers"));
    }
    let text = String::from_utf8_lossy(&text);
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let mut numbers = words.filter(|word| word.starts_with(|it: char| it.is_ascii_digit()));
    let product = numbers.try_fold(LARGEST_VALUE, |product: u64, word| {
        product.checked_mul(word.parse::<u64>().ok()?.max(1))
    });
    product.ok_or(refusal("its shape is impossibly large, or not in decimal"))?;
    NpyHeader::from_reader(&start[..])
        .map_err(|error| refusal(format!("its header is damaged: {error}")))
}

/// The element, whether values are complex, and the byte order.
fn kind_of(plain: &TypeStr) -> io::Result<(Element, bool, Endianness)> {
    let element = match (plain.type_char(), plain.size_field()) {
        (TypeChar::Int, 4) => Element::I32,
        (TypeChar::Int, 8) => Element::I64,
        (TypeChar::Uint, 4) => Element::U32,
        (TypeChar::Uint, 8) => Element::U64,
        (TypeChar::Float, 2) => Element::F16,
        (TypeChar::Float, 4) | (TypeChar::Complex, 8) => Element::F32,
        (TypeChar::Float, 8) | (TypeChar::Complex, 16) => Element::F64,
        _ => {
            let known = "integers of 32 or 64 bits, and floats of 16, 32 or 64";
            return Err(refusal(format!(
                "its type is {plain}, and there are only {known}"
            )));
        }
    };
    Ok((
        element,
        plain.type_char() == TypeChar::Complex,
        plain.endianness(),
    ))
}

fn to_row_major(bytes: &[u8], value_size: usize, header: &NpyHeader) -> Vec<u8> {
    let axes = header
        .shape()
        .iter()
        .zip(header.strides())
        .filter(|(extent, _)| **extent > 1);
    let axes: Vec<_> = axes.rev().collect();
    let mut ordered = Vec::with_capacity(bytes.len());
    for mut index in 0..header.len() {
        let mut place = 0;
        for (extent, stride) in &axes {
            place += index % *extent * *stride;
            index /= *extent;
        }
        ordered.extend(&bytes[place as usize * value_size..][..value_size]);
    }
    ordered
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(descr: &str, fortran: &str, shape: &str, values: &[u8]) -> Vec<u8> {
        let header =
            format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
        [
            b"\x93NUMPY\x01\x00",
            &(header.len() as u16).to_le_bytes()[..],
            header.as_bytes(),
            values,
        ]
        .concat()
    }

    #[test]
    fn either_byte_order_and_either_memory_order_give_one_array() {
        let rows = [1_i32, 2, 3, 4, 5, 6];
        let columns = [1, 4, 2, 5, 3, 6];
        let files = [
            file(
                "'<i4'",
                "False",
                "(2, 3)",
                rows.map(i32::to_le_bytes).as_flattened(),
            ),
            file(
                "'>i4'",
                "False",
                "(2, 3)",
                rows.map(i32::to_be_bytes).as_flattened(),
            ),
            file(
                "'>i4'",
                "True",
                "(2, 3)",
                columns.map(i32::to_be_bytes).as_flattened(),
            ),
        ];
        let bytes = rows.map(i32::to_ne_bytes).as_flattened().into();
        let expected = Array {
            element: Element::I32,
            is_complex: false,
            shape: vec![2, 3],
            bytes,
        };
        let mut written = Vec::new();
        expected.write(&mut written).unwrap();
        for file in files.iter().chain([&written]) {
            assert_eq!(Array::read(&file[..], 24).unwrap(), expected);
        }
    }

    #[test]
    fn what_is_no_array_of_ours_is_named() {
        let plain = |descr, shape| file(descr, "False", shape, &[0; 8]);
        for (file, reason) in [
            (plain("'|O'", "(1,)"), "Python objects"),
            (plain("[('a', '<i4')]", "(1,)"), "records"),
            (plain(&"[".repeat(4000), "(1,)"), "records"),
            (plain("'|i1'", "(1,)"), "its type is |i1"),
            (plain("'<f4'", "(3,)"), "8 of its 12 bytes"),
            (plain("'<f4'", "(1000,)"), "more than the 100"),
            (
                plain("'<f4'", "(4294967296, 4294967296)"),
                "impossibly large",
            ),
            (
                plain("'<f4'", "(0xffffffffff, 0xffffffffff)"),
                "not in decimal",
            ),
            (plain("'<f4'", "(-1,)"), "damaged"),
            (
                b"\x93NUMPY\x02\x00\xff\xff\xff\xff".into(),
                "more than 10000",
            ),
            (b"PK\x03\x04 and so on".into(), ".npz"),
            (b"1,2,3\n4,5,6\n".into(), "not a NumPy"),
        ] {
            let said = Array::read(&file[..], 100).unwrap_err().to_string();
            assert!(said.contains(reason), "{reason}: {said}");
        }
    }

    #[test]
    fn a_replaced_file_keeps_its_permissions() {
        let array = Array::read(&file("'<i4'", "False", "(1,)", &[7; 4])[..], 100).unwrap();
        let private = tempfile::NamedTempFile::new().unwrap();
        array.save(private.path()).unwrap();
        let permissions = private.path().metadata().unwrap().permissions();
        assert_eq!(permissions.mode() & 0o777, 0o600);
        assert_eq!(Array::load(private.path(), 100).unwrap(), array);
    }

    #[test]
    fn no_cut_or_changed_file_causes_a_panic() {
        let whole = file("'>f8'", "True", "(2, 1, 3)", &[7; 48]);
        assert!((0..whole.len()).all(|length| Array::read(&whole[..length], 100).is_err()));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let mut changed = whole.clone();
            for _ in 0..random.u8(1..4) {
                changed[random.usize(6..75)] = random
                    .choice(*b"0129-+.,()[]{}'|<>ifucjeOSUV \\\xff")
                    .unwrap();
            }
            assert!(Array::read(&changed[..], 100).map_or(true, |array| array.bytes.len() <= 100));
        }
    }
}
