//! Reductions and halos of users' own NumPy files.

mod example;

use std::fs;
use std::path::Path;
use std::process::Command;

use ehca_payload::Element;
use ehca_payload::npy::Array;
use tempfile::TempDir;

const EHCA: &str = env!("CARGO_BIN_EXE_ehca-under-test");

fn floats(shape: &[u64], values: &[f32]) -> Array {
    let bytes = values
        .iter()
        .flat_map(|value| value.to_ne_bytes())
        .collect();
    Array {
        element: Element::F32,
        is_complex: false,
        shape: shape.into(),
        bytes,
    }
}

/// It holds `a.npy` and `b.npy`, whose sum is [`sum`].
fn folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, values) in [
        ("a.npy", [1.0, 2.0, 3.0, 4.0]),
        ("b.npy", [0.5, 40.0, -3.0, 0.0]),
    ] {
        floats(&[2, 2], &values)
            .save(&folder.path().join(name))
            .unwrap();
    }
    folder
}

fn sum() -> Array {
    floats(&[2, 2], &[1.5, 42.0, 0.0, 4.0])
}

/// The exit status and standard error.
fn ehca(folder: &Path, arguments: &str) -> (i32, String) {
    let output = Command::new(EHCA)
        .args(arguments.split(' '))
        .current_dir(folder)
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn a_bad_file_is_refused_by_name_and_the_old_output_is_left_whole() {
    let folder = folder();
    let path = |name| folder.path().join(name);
    assert_eq!(
        ehca(
            folder.path(),
            "allreduce --input a.npy --input b.npy --output out.npy"
        )
        .0,
        0
    );
    floats(&[4], &[0.0; 4]).save(&path("flat.npy")).unwrap();
    let field = floats(&[2, 2, 2, 2, 4, 3, 2], &[0.0; 384]);
    field.save(&path("field.npy")).unwrap();
    floats(&[0], &[]).save(&path("empty.npy")).unwrap();
    Array {
        element: Element::I32,
        ..sum()
    }
    .save(&path("whole.npy"))
    .unwrap();
    let bytes = fs::read(path("a.npy")).unwrap();
    fs::write(path("cut.npy"), &bytes[..bytes.len() - 1]).unwrap();

    for (arguments, reason) in [
        (
            "allreduce --input a.npy --input flat.npy",
            r#""flat.npy" holds f32 of shape [4], but "a.npy""#,
        ),
        (
            "allreduce --input a.npy --input whole.npy",
            r#""whole.npy" holds i32"#,
        ),
        (
            "allreduce --input a.npy --input cut.npy",
            r#""cut.npy": it is cut short"#,
        ),
        (
            "allreduce --input empty.npy --input a.npy",
            r#""empty.npy" holds no values"#,
        ),
        (
            "allreduce --input a.npy --input none.npy",
            r#""none.npy": No such file"#,
        ),
        ("allreduce --input a.npy --input b.npy --op xor", "xor"),
        (
            "allreduce --input a.npy --input b.npy --type f64",
            "cannot be used with",
        ),
        ("halo --input a.npy", "give --lattice"),
        (
            "halo --input a.npy --lattice 2x2x2x2",
            r#""a.npy" has 16 bytes"#,
        ),
        ("halo --input field.npy --ls 2", "--ls disagrees"),
        ("halo --input whole.npy", "f32 or f64"),
    ] {
        let (status, said) = ehca(folder.path(), &format!("{arguments} --output out.npy"));
        assert!(
            status == 2 && said.contains(reason),
            "{arguments}: {status}, {said}"
        );
        assert_eq!(Array::load(&path("out.npy"), 16).unwrap(), sum());
    }
}

#[test]
fn a_script_loads_and_saves_arrays() {
    let folder = folder();
    let run = |script: &str| {
        fs::write(folder.path().join("s.poke"), script).unwrap();
        ehca(folder.path(), "run s.poke")
    };
    let script = r#"let total = combine(buffer(adapter(), 16), SUM, F32, load_array("a.npy", F32), load_array("b.npy", F32))
        save_array("sum.npy", F32, total, 2, 2)"#;
    assert_eq!(run(script), (0, String::new()));
    for (script, reason) in [
        (
            r#"load_array("a.npy", I32)"#,
            "holds f32 of shape [2, 2], not i32",
        ),
        (r#"load_array(".", I32)"#, "is not a plain file"),
        (
            r#"save_array("sum.npy", F32, array(F32, 1, 2), 3)"#,
            "8 bytes are not f32 of shape [3]",
        ),
        (
            r#"save_array("sum.npy", BF16, array(BF16, 1))"#,
            "NumPy has no type for bf16",
        ),
    ] {
        let (status, said) = run(script);
        assert!(status == 1 && said.contains(reason), "{said}");
    }
    assert_eq!(
        Array::load(&folder.path().join("sum.npy"), 16).unwrap(),
        sum()
    );
}

#[test]
#[ignore = "needs python3-numpy"]
fn results_equal_numpys() {
    let (folder, script) = (TempDir::new().unwrap(), include_str!("against_numpy.py"));
    let output = Command::new("/usr/bin/python3")
        .args(["-c", script, EHCA])
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    assert_eq!(output.stdout, b"80 reductions agree\n");
}
