use std::io::Write;
use std::process::{Command, Stdio};

use super::{attributes, numbers, objects};

#[test]
#[ignore = "needs a C compiler and the headers of libibverbs 44"]
fn every_offset_size_and_number_is_the_headers() {
    let mut source = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
    for (expression, value) in [attributes::facts(), numbers::facts(), objects::facts()].concat() {
        // Some of the header's numbers are negative.
        let value = value.cast_signed();
        source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
    }
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-xc", "-"]);
    let mut compiler = compiler.stdin(Stdio::piped()).spawn().unwrap();
    (compiler.stdin.take().unwrap().write_all(source.as_bytes())).unwrap();
    assert!(compiler.wait().unwrap().success());
}
