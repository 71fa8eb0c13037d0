use approx::assert_relative_eq;
use safetensors::tensor::{Dtype, TensorView};
use serde_json::json;

use crate::support::{Edited, Sandbox, fixture};

const TRACE: &str = "traces/llama-biased.safetensors";

fn save(sandbox: &Sandbox, name: &str, arrays: &[(&str, &[usize], &[f32])]) {
    let floats = arrays.iter().map(|&(name, shape, values)| {
        (name, TensorView::new(Dtype::F32, shape.into(), bytemuck::cast_slice(values)).unwrap())
    });
    let ids = TensorView::new(Dtype::I32, vec![1, 3], bytemuck::cast_slice(&[7, 8, 9])).unwrap();
    sandbox.write(name, safetensors::serialize(floats.chain([("input_ids", ids)]), None).unwrap());
}

#[test]
fn statistics_are_of_the_finite_values() {
    let sandbox = Sandbox::new();
    let values = [2.0, 4.0, 4.0, 4.0, 5.0, f32::NAN, 5.0, 7.0, 9.0];
    let arrays =
        [("x", &[3, 3][..], &values[..]), ("y", &[3, 1], &[f32::INFINITY; 3]), ("z", &[0], &[])];
    save(&sandbox, "d.safetensors", &arrays);
    let found = sandbox.json(&["inspect", "-m", "d.safetensors", "--token", "1"], 0);
    let [x, y, z] = &found["tensors"].as_array().unwrap()[..] else { panic!("{found}") };
    assert_eq!(json!([x["min"], x["max"], x["mean"], x["std"]]), json!([2.0, 9.0, 5.0, 2.0]));
    assert_relative_eq!(x["rms"].as_f64().unwrap(), 29f64.sqrt());
    assert_eq!(json!([x["nan"], x["first_non_finite"]]), json!([1, {"token": 1, "channel": 2}]));
    assert_eq!(x["values"]["rows"], json!([[4.0, 5.0, "NaN"]]));
    assert_eq!(json!([y["infinite"], y["mean"], z["shape"]]), json!([3, null, [0]]));
    assert_eq!(found["tokens"], json!([7, 8, 9]));
    let text = sandbox.run_line("inspect -m d.safetensors").with_status(0).out;
    assert!(text.contains("x is not finite at token 1, channel 2 (likewise 1 later"), "{text}");
}

#[test]
fn heads_before_tokens_are_read_as_rows() {
    let sandbox = Sandbox::new();
    let values: Vec<_> = (0..12u8).map(f32::from).collect();
    save(&sandbox, "d", &[("q[0]", &[1, 2, 3, 2], &values)]);
    let found = sandbox
        .json(&["inspect", "-m", "d", "--hooks", "q[0]", "--token", "0,2", "--channel", "1-"], 0);
    let tensor = &found["tensors"][0];
    assert_eq!(tensor["token_axis"], 2);
    assert_eq!(tensor["values"]["rows"], json!([[1.0, 6.0, 7.0], [5.0, 10.0, 11.0]]));
}

#[test]
fn outliers_and_zero_rows_are_found_in_a_trace() {
    let (sandbox, mut trace) = (Sandbox::new(), Edited::of(TRACE));
    for token in 0..trace.tokens.len() {
        trace.row("layers.0.q", token)[17] = 500.0;
    }
    trace.row("layers.1.k", 4).iter_mut().for_each(|value| *value *= 100.0);
    trace.row("layers.1.v", 6).fill(0.0);
    trace.metadata.insert("prompt".into(), "\x1b[2J".into());
    // Beside a model's files, it is still a trace.
    sandbox.copy_fixture("llama-biased", "m");
    trace.save(&sandbox, "m/t.safetensors");
    let found =
        sandbox.json(&["inspect", "-m", "m/t.safetensors", "--hooks", "*.0.q,*.1.{k,v}"], 0);
    let [q, k, v] = &found["tensors"].as_array().unwrap()[..] else { panic!("{found}") };
    assert_eq!(
        (&q["outlier_channels"][0]["index"], &q["outlier_tokens"]),
        (&json!(17), &json!([]))
    );
    assert_eq!((&k["outlier_tokens"][0]["index"], &v["zero_tokens"]), (&json!(4), &json!([6])));

    let text = sandbox.run_line("inspect -m m/t.safetensors").with_status(0).out;
    assert!(text.contains("layers.1.v is zero at token 6") && !text.contains('\x1b'), "{text}");
    let places = ["embed ", "layers.0.q ", "layers.0.attn ", "final_norm ", "logits "];
    assert!(places.map(|name| text.find(name).unwrap()).is_sorted(), "{text}");
    for model in ["m", "m/model.safetensors"] {
        assert_eq!(sandbox.json(&["inspect", "-m", model], 0)["config"]["family"], "llama");
    }
}

#[test]
fn values_are_printed_beside_their_tokens_text() {
    let (sandbox, trace) = (Sandbox::new(), fixture("builtin/trace.safetensors"));
    let tokenizer = fixture("builtin/tokenizer.json");
    let arguments =
        ["--hooks", "logits", "--token", "1", "--channel", "9", "--tokenizer", &tokenizer];
    let text =
        sandbox.run(&[&["inspect", "-m", &trace], &arguments[..]].concat()).with_status(0).out;
    let (start, value) = text.trim_end().lines().last().unwrap().rsplit_once(' ').unwrap();
    assert!(start.contains("\" upon\""), "{text}");
    let expected = Edited::of(&trace).row("logits", 1)[9];
    assert_relative_eq!(value.parse::<f32>().unwrap(), expected, max_relative = 1e-5);
}

#[test]
fn a_choice_of_nothing_is_refused() {
    let sandbox = Sandbox::new();
    Edited::of(TRACE).save(&sandbox, "t");
    sandbox.write("cut.npz", b"PK\x03\x04");
    for (line, reason) in [
        ("inspect -m t --hooks nothing*", "matches no tensor; its names are such as"),
        ("inspect -m t --token 999", "no chosen tensor has those tokens"),
        ("inspect -m t --token 5-2", "rising ranges"),
        ("inspect --token 0", "not a trace"),
        ("inspect -m cut.npz", "cut short"),
    ] {
        sandbox.run_line(line).refused_for(reason);
    }
}
