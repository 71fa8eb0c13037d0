//! Traces by name: written, built in memory, and imported.

use std::path::Path;

use tokscope_trace::dump::Dump;
use tokscope_trace::foreign::Known;
use tokscope_trace::names::NameMap;
use tokscope_trace::{Hook, Point, Precision, Trace, TraceBuilder, TraceWriter};

const IN_ORDER: [&str; 9] = [
    "token_embed",
    "position_embed",
    "embed",
    "layers.2.q",
    "layers.2.conv1",
    "layers.2.conv7",
    "layers.2.resid_post",
    "layers.10.q",
    "logits",
];

#[track_caller]
fn refused_for<T: std::fmt::Debug>(outcome: anyhow::Result<T>, reason: &str) {
    let message = format!("{:#}", outcome.unwrap_err());
    assert!(message.contains(reason) && !message.contains("--"), "{message}");
}

#[test]
fn any_name_comes_back_in_the_order_of_the_pass() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("trace");
    let mut writer = TraceWriter::create(&path, &[4, 5], Precision::F16)?;
    let mut builder = TraceBuilder::new(&[4, 5], Precision::F16)?;
    for (index, name) in IN_ORDER.iter().enumerate().rev() {
        let rows = [index as f32, 1.0, 2.0, 3.0];
        rows.chunks(2).try_for_each(|row| writer.append_named(name, 2, row))?;
        builder.insert(name, &[2, 2], &rows)?;
    }
    writer.set_positions(&[0, 900])?;
    builder.set_positions(&[0, 900])?;
    writer.set_metadata("prompt", "Hi");
    builder.set_metadata("prompt", "Hi");
    writer.finish()?;

    for trace in [Trace::open(&path)?, builder.build()] {
        assert_eq!(Vec::from_iter(trace.names()), IN_ORDER);
        assert_eq!(
            Vec::from_iter(trace.hooks()),
            [Hook::EMBED, Point::Q.at(2), Point::ResidPost.at(2), Point::Q.at(10), Hook::LOGITS]
        );
        assert_eq!(trace.rows("layers.2.conv1"), Some(vec![4.0, 1.0, 2.0, 3.0]));
        assert_eq!(trace.row_named("position_embed", 0), Some(vec![1.0, 1.0]));
        assert_eq!(trace.row_named("position_embed", 2), None);
        assert_eq!(trace.row(Point::Q.at(10), 0), Some(vec![7.0, 1.0]));
        assert_eq!((trace.width("token_embed"), trace.width("tokens")), (Some(2), None));
        assert_eq!(trace.positions(), [0, 900]);
        assert_eq!(trace.metadata()["prompt"], "Hi");
        assert_eq!(trace.precision()?, Precision::F16);
    }
    Ok(())
}

#[test]
fn reserved_names_and_wrong_shapes_are_refused() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let mut writer = TraceWriter::create(folder.path().join("trace"), &[4, 5], Precision::F32)?;
    let mut builder = TraceBuilder::new(&[4, 5], Precision::F32)?;
    for (name, reason) in [
        ("tokens", "reserved"),
        ("positions", "reserved"),
        ("__metadata__", "reserved"),
        ("", "empty"),
    ] {
        refused_for(writer.append_named(name, 1, &[0.0; 2]), reason);
        refused_for(builder.insert(name, &[2, 1], &[0.0; 2]), reason);
    }
    refused_for(builder.insert("embed", &[2, 3], &[0.0; 5]), "has 5 values");
    refused_for(builder.insert("embed", &[usize::MAX, 2], &[0.0; 5]), "has 5 values");
    refused_for(builder.insert("embed", &[3, 2], &[0.0; 6]), "expected [2, width]");
    refused_for(builder.insert("embed", &[6], &[0.0; 6]), "expected [2, width]");
    refused_for(builder.insert("embed", &[2, 0], &[]), "expected [2, width]");
    refused_for(builder.set_positions(&[1]), "1 positions for 2 tokens");
    builder.insert("embed", &[1, 2, 3], &[0.0; 6])?;
    refused_for(builder.insert("embed", &[2, 3], &[0.0; 6]), "twice");
    refused_for(TraceBuilder::new(&[], Precision::F32), "at least one token");
    Ok(())
}

/// An `.npy` file of version 1.
fn npy(kind: &str, is_fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': {kind}, 'fortran_order': {is_fortran}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

fn import(folder: &Path, names: &NameMap, hooks: &[&str]) -> anyhow::Result<Trace> {
    let hooks = hooks.iter().map(|name| name.to_string()).collect();
    let known = Known { hooks, tokens: Some(vec![4, 5]), ..Known::default() };
    Trace::of_dump(&Dump::open(folder)?, names, known)
}

#[test]
fn a_dump_may_use_any_name_that_the_model_has() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    let array = npy("'<f4'", "False", "(2, 1)", bytemuck::cast_slice(&[1f32, 2.0]));
    for name in ["token_embed", "block3.mix", "embed", "mask"] {
        std::fs::write(folder.join(format!("{name}.npy")), &array)?;
    }
    let path = folder.join("map.json");
    std::fs::write(&path, r#"{"block{N}.mix": "layers.{N}.mixed"}"#)?;
    let map = NameMap::load(path.to_str().unwrap())?;

    let hooks = ["token_embed", "embed", "layers.3.mixed"];
    let trace = import(folder, &map, &hooks)?;
    assert_eq!(Vec::from_iter(trace.names()), hooks);
    assert_eq!(trace.rows("layers.3.mixed"), Some(vec![1.0, 2.0]));
    assert!(import(folder, &NameMap::default(), &["embed"])?.names().eq(["embed"]));
    refused_for(
        import(folder, &map, &["embed"]),
        "map.json: \"block{N}.mix\": `layers.{N}.mixed` is not a hook",
    );
    std::fs::write(folder.join("token_embed.npy"), npy("'<f4'", "False", "(3, 1)", &[0; 12]))?;
    refused_for(import(folder, &map, &hooks), "\"token_embed\" has shape [3, 1]");
    Ok(())
}

#[test]
fn a_bad_npy_file_is_refused_by_name() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let floats = |shape: &str| npy("'<f4'", "False", shape, &[0; 16]);
    for (contents, reason) in [
        (b"not an array".to_vec(), "found no whole .npy header"),
        (floats("(2, 2)")[..30].to_vec(), "found no whole .npy header"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{}".to_vec(), "found no whole .npy header"),
        (floats("None"), "found the header \"{'descr': '<f4'"),
        (floats("(-2, -2)"), "found the header"),
        (floats(&"(".repeat(60_000)), "found the header"),
        (npy(&"[".repeat(60_000), "False", "(2, 2)", &[0; 16]), "found the header"),
        (npy("[('a', '<f4')]", "False", "(2, 2)", &[0; 16]), "found the header"),
        (floats("(2, 3)"), "found 16 bytes of data, but the shape [2, 3] needs 24"),
        (floats("(4294967295, 4294967295, 9)"), "found 16 bytes of data"),
        (floats(&format!("({})", "1,".repeat(65))), "the array has 65 dimensions"),
        (npy("'>f4'", "False", "(2, 2)", &[0; 16]), "the type is \">f4\""),
    ] {
        std::fs::write(folder.path().join("embed.npy"), contents)?;
        let outcome = import(folder.path(), &NameMap::default(), &[]);
        refused_for(outcome, &format!("embed.npy: {reason}"));
    }
    Ok(())
}
