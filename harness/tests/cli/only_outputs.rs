//! `verify` and `diff` on dumps of outputs alone, all derived from PyTorch's logits.

use safetensors::tensor::{Dtype, TensorView};
use serde_json::{Value, json};

use crate::support::{Edited, Sandbox, cause, fixture};

const MODEL: &str = "llama-biased";
const TRACE: &str = "traces/llama-biased.safetensors";

type Array = (&'static str, Dtype, Vec<usize>, Vec<u8>);

fn floats(name: &'static str, rows: &[Vec<f32>]) -> Array {
    let bytes = bytemuck::cast_slice(&rows.concat()).to_vec();
    (name, Dtype::F32, vec![rows.len(), rows[0].len()], bytes)
}

fn integers(name: &'static str, shape: &[usize], values: &[i64]) -> Array {
    (name, Dtype::I64, shape.to_vec(), bytemuck::cast_slice(values).to_vec())
}

fn log_softmax(rows: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let normalised = |row: &Vec<f32>| {
        let total = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        row.iter().map(|&logit| (f64::from(logit) - total) as f32).collect()
    };
    rows.iter().map(normalised).collect()
}

fn ranking(row: &[f32]) -> Vec<usize> {
    let mut ids: Vec<_> = (0..row.len()).collect();
    ids.sort_by(|a, b| row[*b].total_cmp(&row[*a]));
    ids
}

/// Five of each row's likeliest, from the rank `first` on.
fn top(name: &'static str, rows: &[Vec<f32>], first: usize) -> Vec<Array> {
    let ids: Vec<_> = rows.iter().map(|row| ranking(row)[first..][..5].to_vec()).collect();
    let values = rows.iter().zip(&ids).map(|(row, ids)| ids.iter().map(|&id| row[id]).collect());
    let flat: Vec<_> = ids.concat().into_iter().map(|id| id as i64).collect();
    vec![floats(name, &Vec::from_iter(values)), integers("top_ids", &[rows.len(), 5], &flat)]
}

fn save(sandbox: &Sandbox, name: &str, tokens: &[i64], mut arrays: Vec<Array>) {
    arrays.push(integers("tokens", &[tokens.len()], tokens));
    let views = arrays.iter().map(|(name, dtype, shape, bytes)| {
        (*name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    sandbox.write(name, safetensors::serialize(views, None).unwrap());
}

fn logits_of(trace: &Edited) -> Vec<Vec<f32>> {
    let logits = &trace.hooks["logits"];
    logits.chunks(logits.len() / trace.tokens.len()).map(<[f32]>::to_vec).collect()
}

/// Each with the array that is to blame, and whether a pass is partial.
fn forms(logits: &[Vec<f32>]) -> Vec<(Vec<Array>, &'static str, bool)> {
    let (logprobs, last) = (log_softmax(logits), logits.len() - 1);
    let padded: Vec<_> = logits.iter().map(|row| [&row[..], &[0.0; 13]].concat()).collect();
    let picked = floats("logits", &[logits[last].clone(), logits[2].clone()]);
    vec![
        (vec![floats("logprobs", &logprobs)], "logprobs", false),
        (vec![floats("logits", &logprobs)], "logits", false),
        (vec![floats("logits", &padded)], "logits", false),
        (vec![floats("logprobs", &log_softmax(&padded))], "logprobs", false),
        (top("top_logprobs", &logprobs, 0), "top_logprobs", true),
        (top("top_logits", &logits[3..], 0), "top_logits", true),
        (vec![floats("logits", &logits[last..])], "logits", true),
        (vec![picked, integers("rows", &[2], &[-1, 2])], "logits", true),
    ]
}

fn verify(sandbox: &Sandbox, status: i32) -> Value {
    sandbox.json(&["verify", "-m", &fixture(MODEL), "--reference", "d", "-o", "out"], status)
}

#[test]
fn every_form_passes_when_right_and_fails_at_the_token_that_is_wrong() {
    let (sandbox, trace) = (Sandbox::new(), Edited::of(TRACE));
    let (mut logits, last) = (logits_of(&trace), trace.tokens.len() - 1);
    let both =
        |status| [verify(&sandbox, status), sandbox.json(&["diff", &fixture(TRACE), "d"], status)];
    for (arrays, tensor, is_partial) in forms(&logits) {
        save(&sandbox, "d", &trace.tokens, arrays);
        both(0).iter().for_each(|report| assert_eq!(report["partial"], is_partial, "{tensor}"));
    }
    let second = ranking(&logits[last])[1];
    logits[last][second] += 0.05;
    for (arrays, tensor, _) in forms(&logits) {
        save(&sandbox, "d", &trace.tokens, arrays);
        for report in both(1) {
            let found = ["hook", "tensor", "token"].map(|key| &report["first_failure"][key]);
            assert_eq!(json!(found), json!(["logits", tensor, last]));
        }
    }
}

#[test]
fn faults_of_the_whole_row_are_named() {
    let (sandbox, trace) = (Sandbox::new(), Edited::of(TRACE));
    let logits = logits_of(&trace);
    let changed = |change: fn(f32) -> f32| -> Vec<Vec<f32>> {
        logits.iter().map(|row| row.iter().copied().map(change).collect()).collect()
    };
    let before_last = &logits[logits.len() - 3..][..2];
    for (arrays, words) in [
        (top("top_logprobs", &log_softmax(&changed(|it| it / 0.8)), 0), "temperature of 0.800"),
        (top("top_logprobs", &logits, 0), "off by one constant"),
        (vec![floats("logprobs", &changed(|_| f32::NAN))], "not finite"),
        (vec![floats("logprobs", &changed(|_| 0.0))], "zero"),
        (vec![floats("logits", before_last)], "the token before"),
        // Right values, but the best token is missing from every list.
        (top("top_logits", &logits, 1), ""),
    ] {
        save(&sandbox, "d", &trace.tokens, arrays);
        let report = verify(&sandbox, 1);
        assert!(cause(&report).contains(words), "{report:#}");
    }
}

#[test]
fn malformed_outputs_are_refused_with_the_fix() {
    let (sandbox, trace) = (Sandbox::new(), Edited::of(TRACE));
    let logits = logits_of(&trace);
    let one = || floats("top_logits", &[vec![1.0]]);
    let narrow: Vec<_> = logits.iter().map(|row| row[..50].to_vec()).collect();
    for (arrays, reason) in [
        (vec![one()], "save them as `top_ids`"),
        (vec![one(), integers("top_ids", &[1, 2], &[1, 2])], "expected [1, 1]"),
        (vec![one(), integers("top_ids", &[1, 1], &[131])], "expected ids below 131"),
        (vec![one(), integers("top_ids", &[1, 1], &[-1])], "holds -1"),
        (vec![floats("logits", &logits[..1]), integers("rows", &[1], &[99])], "holds 99"),
        (vec![floats("logits", &logits[..2]), integers("rows", &[2], &[1, 1])], "different ones"),
        (vec![floats("logprobs", &[&logits[..], &logits].concat())], "generated tokens"),
        (vec![floats("logprobs", &narrow)], "50 wide"),
    ] {
        save(&sandbox, "d", &trace.tokens, arrays);
        sandbox.run(&["verify", "-m", &fixture(MODEL), "--reference", "d"]).refused_for(reason);
    }
}

/// Two runs that take different tokens after token 5, each preferring its own by `margin`.
fn parted(margin: f32) -> [Edited; 2] {
    let mut trace = Edited::of(TRACE);
    let row = trace.row("logits", 5).to_vec();
    let best = ranking(&row);
    [(best[0], best[1]), (best[1], best[0])].map(|(own, other)| {
        let mut run = trace.clone();
        run.row("logits", 5)[own] = row[best[0]] + margin;
        run.row("logits", 5)[other] = row[best[0]];
        run.tokens[6] = own as i64;
        run.row("embed", 6)[0] = own as f32;
        run
    })
}

#[test]
fn runs_that_part_pass_only_on_a_near_tie_of_their_own() {
    let sandbox = Sandbox::new();
    let diff = |runs: &[Edited; 2], options: &[&str], status| {
        runs.iter().zip(["a", "b"]).for_each(|(run, name)| run.save(&sandbox, name));
        for (run, name) in runs.iter().zip(["top-a", "top-b"]) {
            save(
                &sandbox,
                name,
                &run.tokens,
                top("top_logprobs", &log_softmax(&logits_of(run)), 0),
            );
        }
        [["a", "b"], ["top-a", "top-b"]]
            .map(|names| sandbox.json(&[&["diff"], &names[..], options].concat(), status))
    };
    for report in diff(&parted(1e-5), &[], 0) {
        assert_eq!(report["partial"], true);
        assert!(report["notes"].to_string().contains("part at token 6 on a near-tie"));
    }
    for report in diff(&parted(0.5), &[], 1) {
        assert_eq!(report["failures"], json!(["logits", "tokens"]));
    }
    // The rows are within this limit, and the margin is still far beyond how much the runs differ.
    for report in diff(&parted(0.5), &["--limit", "0.45"], 1) {
        assert!(cause(&report).contains("a fault and no near-tie"), "{report:#}");
    }
    let mut other_prompt = parted(1e-5);
    other_prompt[1].tokens[6] = ranking(other_prompt[0].row("logits", 5))[9] as i64;
    for report in diff(&other_prompt, &[], 1) {
        assert_eq!(report["failures"], json!(["tokens"]));
        assert!(cause(&report).contains("the prompts differ"));
    }
}

#[test]
fn tokens_after_a_prompt_must_be_greedy() {
    let sandbox = Sandbox::new();
    let expected = std::fs::read(fixture("builtin/expected.json")).unwrap();
    let greedy = &serde_json::from_slice::<Value>(&expected).unwrap()["greedy"];
    let prompt = greedy["prompt"].as_str().unwrap();
    let mut tokens = Edited::of("builtin/trace.safetensors").tokens;
    let prompt_len = tokens.len();
    tokens.extend(greedy["tokens"].as_array().unwrap()[..12].iter().map(|it| it.as_i64().unwrap()));
    let verify = |tokens: &[i64], status| {
        let list = json!(tokens).to_string();
        let line = format!("trace --exact --tokens {} -o t", list.trim_matches(['[', ']']));
        sandbox.run_line(&line).with_status(0);
        let logits = logits_of(&Edited::of(sandbox.path("t")));
        // As generation saves them: the rows that chose the new tokens.
        save(&sandbox, "d", tokens, top("top_logits", &logits[prompt_len - 1..][..12], 0));
        ["t", "d"].map(|name| sandbox.json(&["verify", "--reference", name, "-p", prompt], status))
    };
    for report in verify(&tokens, 0) {
        assert!(report["notes"].to_string().contains("greedy decoding gives the 12 tokens"));
    }
    tokens[prompt_len + 4] += 1;
    let [report, _] = verify(&tokens, 1);
    assert_eq!(report["failures"], json!(["tokens"]));
    assert_eq!(report["first_failure"]["token"], prompt_len + 4);
    assert!(cause(&report).contains("no near-tie"));
}

fn hook(trace: &Edited, name: &'static str) -> Array {
    let values = &trace.hooks[name];
    floats(name, &Vec::from_iter(values.chunks(values.len() / trace.tokens.len()).map(Vec::from)))
}

#[test]
fn every_form_is_judged_beside_a_hook_too() {
    let (sandbox, trace) = (Sandbox::new(), Edited::of(TRACE));
    let (mut logits, last) = (logits_of(&trace), trace.tokens.len() - 1);
    for status in [0, 1] {
        // Padded logits beside hooks are a trace of the wrong width.
        let forms = forms(&logits).into_iter().enumerate().filter(|(index, _)| *index != 2);
        for (_, (mut arrays, tensor, _)) in forms {
            arrays.push(hook(&trace, "embed"));
            save(&sandbox, "d", &trace.tokens, arrays);
            let diff = sandbox.json(&["diff", &fixture(TRACE), "d", "-o", "out"], status);
            for report in [verify(&sandbox, status), diff] {
                let blamed = (status == 1).then_some(tensor);
                assert_eq!(report["first_failure"]["tensor"], json!(blamed));
                assert_eq!(report["hooks"].as_array().unwrap().len(), 2, "{tensor}");
                let unchecked = report["unchecked"].to_string();
                assert!(!unchecked.contains("no hook") && !unchecked.contains("last hook"));
            }
        }
        let second = ranking(&logits[last])[1];
        logits[last][second] += 0.05;
    }
}

#[test]
fn diff_compares_the_last_rows_that_both_have() {
    let (sandbox, trace) = (Sandbox::new(), Edited::of(TRACE));
    let logits = logits_of(&trace);
    let with_tail = |name, tokens: &[i64], rows: &[Vec<f32>]| {
        save(&sandbox, name, tokens, vec![hook(&trace, "embed"), floats("logits", rows)]);
    };
    with_tail("a", &trace.tokens, &logits[10..]);
    with_tail("b", &trace.tokens, &logits[8..]);
    sandbox.json(&["diff", "a", "b", "--strict"], 0);
    sandbox.json(&["diff", "b", "a", "--strict"], 0);
    with_tail("b", &trace.tokens, &logits[..1]);
    assert_eq!(sandbox.json(&["diff", "a", "b", "-o", "out"], 1)["failures"], json!(["logits"]));
    let mut parted = trace.tokens.clone();
    parted[4] += 1;
    with_tail("b", &parted, &logits[10..]);
    assert_eq!(sandbox.json(&["diff", "a", "b"], 1)["failures"], json!(["tokens"]));
}

#[test]
fn options_for_hooks_are_refused() {
    let (sandbox, trace, model) = (Sandbox::new(), Edited::of(TRACE), fixture(MODEL));
    save(&sandbox, "d", &trace.tokens, vec![floats("logprobs", &log_softmax(&logits_of(&trace)))]);
    for command in [&["verify", "-m", &model, "--reference", "d"][..], &["diff", "d", "d"]] {
        let run = |option: [&str; 2]| sandbox.run(&[command, &option].concat());
        run(["--save-names", "map"]).refused_for("are for hooks");
        run(["--ignore", "*.q"]).refused_for("are for hooks");
        run(["--names", "map"]).refused_for("no such name map");
    }
    sandbox.run_line("verify --reference d --board pi").refused_for("tokscope's own format");
}
