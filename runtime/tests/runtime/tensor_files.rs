//! NumPy and the safetensors package write the files that are read here, and read those that are written.

use crate::plans::*;
use crate::session::load;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;
use std::{env, fs};
use tempfile::{TempDir, tempdir};
use tg_ir::layout::Placement;
use tg_runtime::*;

fn python(folder: &Path, script: &str) {
    let prelude = "import json, os, numpy as np, safetensors.numpy as st\nx = np.arange(24).reshape(2, 3, 4)\n";
    let mut command = Command::new(env::var_os("TG_PYTHON").unwrap_or("python3".into()));
    let output = command.current_dir(folder).arg("-c").arg([prelude, script].concat()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn written_by(script: &str) -> TempDir {
    let folder = tempdir().unwrap();
    python(folder.path(), script);
    folder
}

fn read_x(path: &Path, dtype: DType) -> Result<Tensor, Error> {
    let mut files = TensorFiles::open([path])?;
    files.name_lone_array("x");
    Ok(load(identity(3, &[port("x", dtype, &[2, 3, 4], split(2, 4, 3))])).call("main", &files)?.remove(0).1)
}

#[test]
fn files_as_people_save_them_read_alike() {
    let folder = written_by(
        r#"
for code in ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]:
    st.save_file({"x": x.astype(code)}, f"{code}.safetensors", metadata={"format": "pt"})
    for name, order in [("little", "<"), ("big", ">")]:
        np.save(f"{code}-{name}.npy", x.astype(order + code))
        np.save(f"{code}-{name}-fortran.npy", np.asfortranarray(x.astype(order + code)))
x = x.astype("f4")
np.savez("f-plain.npz", x=x, labels=np.array(["a", "b"]))
np.savez("f-unnamed.npz", x)
np.savez_compressed("f-compressed.npz", y=x + 1, x=np.asfortranarray(x.astype(">f8")))
for version in (2, 3):
    with open(f"f-version{version}.NPY", "wb") as file:
        np.lib.format.write_array(file, x, version=(version, 0))
header = b'{"x":{"dtype":"F32","shape":[2,3,4],"data_offsets":[0,96]}}'
open("f-unaligned.bin", "wb").write(len(header).to_bytes(8, "little") + header + x.tobytes())
for folder in ["f-sharded", "f-folder", "f-arrays"]:
    os.mkdir(folder)
for folder in ["f-sharded", "f-folder"]:
    st.save_file({"y": x + 1}, f"{folder}/1.safetensors")
    st.save_file({"x": x}, f"{folder}/2.safetensors")
st.save_file({"x": x + 1}, "f-sharded/consolidated.safetensors")
index = {"metadata": {}, "weight_map": {"y": "1.safetensors", "x": "2.safetensors"}}
json.dump(index, open("f-sharded/model.safetensors.index.json", "w", encoding="utf-8-sig"), indent=2)
np.save("f-arrays/x.npy", x)
np.save("f-arrays/y.npy", x + 1)
"#,
    );
    let paths: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(paths.len(), 64);
    for path in paths {
        let dtype = if path.file_name().unwrap().as_encoded_bytes()[0] == b'f' { DType::F32 } else { DType::I32 };
        assert_eq!(read_x(&path, dtype).unwrap(), counting(&TensorType::new(dtype, [2, 3, 4])), "{path:?}");
    }
}

#[test]
fn bad_files_are_refused_with_the_cause() {
    let folder = written_by(
        r#"
import pickle
x = x.astype("f4")
st.save_file({"x": x}, "x.safetensors"), np.save("x.npy", x), np.savez("x.npz", x=x)
np.save("complex.npy", x.astype("c8")), np.save("objects.npy", x.astype(object))
data = open("x.npz", "rb").read()
open("flipped.npz", "wb").write(data.replace(x.tobytes(), (x + 1).tobytes()))
open("longer.safetensors", "wb").write(open("x.safetensors", "rb").read() + b"\n")
open("pointer.safetensors", "w").write("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
open("empty.npy", "w"), open("text.csv", "w").write("1,2,3\n4,5,6\n"), pickle.dump(x, open("model.bin", "wb"))
open("commented.json", "w").write("// shards\n{}")
os.mkdir("nothing"), os.mkdir("twice")
st.save_file({"x": x}, "twice/a.safetensors"), st.save_file({"x": x}, "twice/b.safetensors")
for name, entry in [("gone", {"x": "2.safetensors"}), ("away", {"x": "../x.safetensors"}), ("stale", {"y": "x.safetensors"})]:
    json.dump({"weight_map": entry}, open(f"{name}.json", "w"))
"#,
    );
    let refused = |name: &str, cause: &str| {
        let message = read_x(&folder.path().join(name), DType::F32).unwrap_err().to_string();
        assert!(message.contains(cause), "{name}: {message}");
    };
    refused("absent.npy", "absent.npy: No such file");
    refused("complex.npy", "the NumPy type '<c8'");
    refused("objects.npy", "the NumPy type '|O'");
    refused("flipped.npz", "damaged");
    refused("longer.safetensors", "1 bytes more");
    refused("pointer.safetensors", "Git LFS pointer");
    refused("empty.npy", "it is empty");
    refused("text.csv", "not a safetensors, .npy or .npz file");
    refused("model.bin", "pickle");
    refused("nothing", "holds no");
    refused("twice", "it holds `x`, and so does");
    refused("gone.json", "its shard 2.safetensors is missing");
    refused("away.json", "outside its folder");
    refused("commented.json", "not the index of a sharded checkpoint: expected value at line 1");
    refused("stale.json", "it lacks `y`");
    for name in ["x.safetensors", "x.npy", "x.npz"] {
        let whole = fs::read(folder.path().join(name)).unwrap();
        for length in 1..whole.len() {
            fs::write(folder.path().join("cut"), &whole[..length]).unwrap();
            refused("cut", "truncated");
        }
    }
}

/// Writes `x` after a header whose dictionary is any text.
const WRITE_NPY: &str = r#"
def write(name, text, version=1, length=None):
    text = text.encode("latin1")
    length = (length or len(text)).to_bytes(2 if version == 1 else 4, "little")
    open(name, "wb").write(b"\x93NUMPY" + bytes([version, 0]) + length + text + x.astype("<f4").tobytes())
header = lambda shape, descr="<f4": f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}\n"
"#;

#[test]
fn npy_headers_of_other_writers_are_read() {
    let script = r#"
write("python2.npy", header("(2L, 3L, 4L)"))
write("native.npy", header((2, 3, 4), "=f4"))
write("no-order.npy", header((2, 3, 4), "f4"))
write("json-like.npy", '{"shape":(2,3,4),\n "fortran_order":False,\r\n "descr":"<f4"}')
write("padded.npy", header((2, 3, 4)) + " " * 100_000, version=2)
fields = [("caf\xe9", "f4", (2,)), ("inner", [("a", "i4")])]
others = dict(records=np.zeros(2, fields), dates=np.zeros(2, "M8[s]"), raw=np.zeros(2, "V2"), objects=x.astype(object))
np.savez("among-others.npz", x=x.astype("f4"), **others)
"#;
    let folder = written_by(&[WRITE_NPY, script].concat());
    let paths: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(paths.len(), 6);
    for path in paths {
        assert_eq!(read_x(&path, DType::F32).unwrap(), counting(&TensorType::new(DType::F32, [2, 3, 4])), "{path:?}");
    }
}

#[test]
fn malformed_and_huge_npy_headers_are_refused() {
    let script = r#"
write("claims-4-gib.npy", header((2, 3, 4)), version=2, length=2**32 - 1)
write("long.npy", header((2, 3, 4)) + " " * 2**21, version=2)
write("overflowing.npy", header((2**40, 2**40)))
write("beyond-u64.npy", header((2**70,)))
write("negative.npy", header((-2, 3, 4)))
write("large.npy", header((2**40,)))
write("nested.npy", header("(" * 20_000 + ")" * 20_000))
write("no-shape.npy", "{'descr': '<f4', 'fortran_order': False}\n")
write("not-text.npy", "\xff\x00\xfe")
write("version4.npy", header((2, 3, 4)), version=4)
np.save("records.npy", np.zeros(2, [("a", "f4")]))
"#;
    let folder = written_by(&[WRITE_NPY, script].concat());
    for (name, cause) in [
        ("claims-4-gib.npy", "it is truncated inside its header"),
        ("long.npy", "its header is too long"),
        ("overflowing.npy", "its shape is too large"),
        ("beyond-u64.npy", "its header is malformed"),
        ("negative.npy", "its header is malformed"),
        ("large.npy", "it is truncated: it has"),
        ("nested.npy", "its header is malformed"),
        ("no-shape.npy", "its header is malformed"),
        ("not-text.npy", "its header is malformed"),
        ("version4.npy", "not a .npy file of version 1, 2 or 3"),
        ("records.npy", "its elements are records"),
    ] {
        let message = read_x(&folder.path().join(name), DType::F32).unwrap_err().to_string();
        assert!(message.contains(cause), "{name}: {message}");
    }
}

#[test]
fn numpy_reads_what_is_written() {
    let folder = tempdir().unwrap();
    let named = |dtype: DType, shape: &[u64]| (dtype.to_string(), counting(&TensorType::new(dtype, shape)));
    let all =
        [named(DType::Bool, &[3]), named(DType::F16, &[2, 3, 4]), named(DType::I64, &[]), named(DType::F32, &[0, 2])];
    let bf16 = [named(DType::Bf16, &[2, 3, 4])];
    for (name, tensors) in [("a.safetensors", &all[..]), ("a.npz", &all), ("b.npy", &bf16), ("b.safetensors", &bf16)] {
        let path = folder.path().join(name);
        OutputFile::new(&path, tensors.len()).unwrap().write(tensors).unwrap();
        let (name, tensor) = &tensors[0];
        let mut files = TensorFiles::open([path]).unwrap();
        files.name_lone_array(name);
        let port = port(name, tensor.ty.dtype, &tensor.ty.shape, Placement::Replicated);
        assert_eq!(&files.tensor(Role::Inputs, &port).unwrap(), tensor);
    }
    let check = r#"
same = lambda a, b: np.testing.assert_array_equal(a, b, strict=True)
for file in [st.load_file("a.safetensors"), np.load("a.npz")]:
    same(file["bool"], np.array([False, True, True])), same(file["f16"], x.astype("f2"))
    same(file["i64"], np.array(0, "i8")), same(file["f32"], np.zeros((0, 2), "f4"))
same(np.load("b.npy"), x.astype("f4"))
"#;
    python(folder.path(), check);
}

#[test]
fn a_failed_write_keeps_the_old_file() {
    let folder = tempdir().unwrap();
    let (path, link) = (folder.path().join("out"), folder.path().join("link"));
    fs::write(&path, "old").unwrap();
    let error = write_atomically(&path, |file| file.write_all(&[0; 1 << 16]).and(Err(ErrorKind::StorageFull.into())));
    assert!(error.unwrap_err().to_string().starts_with("cannot write "));
    assert_eq!((fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()), (b"old".into(), 1));

    std::os::unix::fs::symlink(&path, &link).unwrap();
    write_atomically(&link, |file| file.write_all(b"new")).unwrap();
    assert_eq!((fs::read(&path).unwrap(), link.is_symlink()), (b"new".into(), true));
}
