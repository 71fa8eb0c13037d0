//! A sharded model against PyTorch and against one process, and what is refused.

use rayon::prelude::*;
use serde_json::json;
use tokscope::engine::{Family, Model};

use super::launch::{TOKSCOPE, json, layout, mpirun, run};
use crate::support::{Edited, Sandbox, finish, fixture};

fn verify(model: &str, trace: &str) -> String {
    let trace = fixture(&format!("traces/{trace}.safetensors"));
    format!("verify {} --reference {trace} --json", fixture(model))
}

#[test]
fn every_familys_fixture_passes_in_a_pipeline_of_divided_layers() {
    let folders = std::fs::read_dir(fixture("")).unwrap();
    let names = folders.map(|it| it.unwrap().file_name().into_string().unwrap());
    let has_trace =
        |name: &String| std::fs::exists(fixture(&format!("traces/{name}.safetensors"))).unwrap();
    let names = Vec::from_iter(names.filter(has_trace));
    let families = names.par_iter().map(|name| {
        let config = Model::open(fixture(name)).unwrap().config().clone();
        let is_recurrent_only =
            [Family::Mamba, Family::Mamba2].contains(&config.family) || name == "mamba3";
        let (ranks, flags) = layout(config.layers.min(2), if is_recurrent_only { 1 } else { 2 });
        let report =
            json(run(&Sandbox::new(), ranks, &format!("{} {flags}", verify(name, name))), 0);
        assert!(report["notes"].to_string().contains(&format!("rank {} on", ranks - 1)), "{name}");
        config.family
    });
    let families: Vec<Family> = families.collect();
    assert_eq!(Family::ALL.iter().find(|it| !families.contains(it)), None);
}

#[test]
fn uneven_shares_and_shared_keys_pass() {
    let cases = [
        ("llama-mixed.gguf", "llama-mixed", 3),
        ("llama-odd", "llama-odd", 4),
        ("deepseek3", "deepseek3", 3),
        ("gemma4", "gemma4", 3),
        ("gguf/qwen3-next.gguf", "qwen3-next-gguf", 4),
    ];
    cases.par_iter().for_each(|(model, trace, ranks)| {
        let line = format!("{} --tensor-parallel {ranks}", verify(model, trace));
        assert_eq!(json(run(&Sandbox::new(), *ranks, &line), 0)["verdict"], "pass");
    });
}

#[test]
fn every_form_of_weights_can_be_divided() {
    let adapted = format!("{}+{}", fixture("phi3"), fixture("gradients/adapter"));
    let forms = ["scaled/gptq-4-act-order", "scaled/fp8-blocks", "scaled/fp8-fp4"];
    let home = Sandbox::new();
    home.run_line("pack built-in:Q4_0 -o packed.tokscope").with_status(0);
    let packed = home.path("packed.tokscope").display().to_string();
    let models = Vec::from_iter(forms.map(fixture).into_iter().chain([adapted, packed]));
    models.par_iter().for_each(|model| {
        let sandbox = Sandbox::new();
        sandbox
            .run_line(&format!("trace {model} --tokens 5,9,2,7,1,8 --exact -o one"))
            .with_status(0);
        let report = json(
            run(&sandbox, 2, &format!("verify {model} --reference one --json --tensor-parallel 2")),
            0,
        );
        assert_eq!(report["verdict"], "pass");
    });
}

#[test]
fn a_pipelines_trace_has_the_bits_of_one_process() {
    let tokens = Vec::from_iter((0..70).map(|it| (it * 7 % 100).to_string())).join(",");
    let cases = [("llama-mixed.gguf", 2), ("deepseek4", 3), ("gemma4", 4), ("jamba", 4)];
    cases.par_iter().for_each(|(model, stages)| {
        let (sandbox, line) =
            (Sandbox::new(), format!("trace {} --tokens {tokens}", fixture(model)));
        sandbox.run_line(&format!("{line} -o one")).with_status(0);
        run(&sandbox, *stages, &format!("{line} -o many --pipeline-parallel {stages}"))
            .with_status(0);
        let [one, many] = ["one", "many"].map(|name| Edited::of(sandbox.path(name)).hooks);
        assert!(one.len() > 30 && one == many, "{model}");
    });
}

#[test]
fn long_reductions_give_the_bits_of_short_ones() {
    let sandbox = Sandbox::new();
    let tokens = Vec::from_iter((0..71).map(|it| (it * 5).to_string())).join(",");
    let [long, short] = [71, 1].map(|chunk| {
        let line = format!(
            "trace --tokens {tokens} --hooks logits --chunk {chunk} -o out --tensor-parallel 3"
        );
        run(&sandbox, 3, &line).with_status(0);
        Edited::of(sandbox.path("out")).hooks
    });
    assert!(long == short);
}

#[test]
fn only_rank_0_reads_and_prints() {
    let sandbox = Sandbox::new();
    sandbox.write("prompt", "Once upon");
    let line = "run -n 24 --temperature 0 --draft lookup";
    let alone =
        sandbox.run(&["run", "-p", "Once upon", "-n", "24", "--temperature", "0"]).with_status(0);
    let (ranks, flags) = layout(2, 2);
    let mut command = mpirun(&sandbox, &[(ranks, format!("{TOKSCOPE} {line} -f - {flags}"))]);
    let shared = finish(command.stdin(std::fs::File::open(sandbox.path("prompt")).unwrap()));
    assert_eq!(shared.with_status(0).out, alone.out);
}

#[test]
fn ranks_without_a_layout_say_that_they_run_alone() {
    let errors = run(&Sandbox::new(), 2, "run -p Once -n 1").with_status(0).errors;
    assert_eq!(errors.matches("runs the whole model alone").count(), 2, "{errors}");
}

#[test]
fn stages_take_the_layers_given_and_too_little_memory_is_a_warning() {
    let sandbox = Sandbox::new();
    let line = format!("trace {} --tokens 1,2 -o out --pipeline-parallel 2", fixture("jamba"));
    let given = run(&sandbox, 2, &format!("{line} --stage-layers 1,4")).with_status(0).errors;
    assert!(given.contains(": layers 1 to 4,"), "{given}");

    let line = "run -p Once -n 1 --pipeline-parallel 2 --rank-memory 1";
    let short = run(&sandbox, 2, line).with_status(0).errors;
    assert!(short.contains("times the memory that the ranks have"), "{short}");
}

#[test]
fn what_cannot_work_is_refused_before_any_work() {
    let [qwen, mamba] = ["qwen2", "mamba"].map(fixture);
    let cases = [
        (3, "run -p Once --pipeline-parallel 3".to_owned(), "the counts that work are 1 to 2"),
        (
            3,
            "run -p Once --pipeline-parallel 2".into(),
            "these flags take 2 ranks, but the job has 3",
        ),
        (3, "run built-in:Q4_K_M -p Once --tensor-parallel 3".into(), "the counts that work are 1"),
        (
            2,
            format!("trace {mamba} --tokens 1 -o out --tensor-parallel 2"),
            "neither attention nor feed-forward",
        ),
        (
            2,
            format!("verify {qwen} --gradients --tensor-parallel 2"),
            "--gradients runs in one process",
        ),
        (2, "run -p Once --pipeline-parallel 2 --stage-layers 1,2".into(), "add up to 2"),
        (2, "run -p Once --tensor-parallel 2 --stage-layers 2".into(), "add --pipeline-parallel"),
    ];
    cases
        .par_iter()
        .for_each(|(ranks, line, reason)| run(&Sandbox::new(), *ranks, line).refused_for(reason));
}

#[test]
fn a_rank_with_another_model_or_none_is_named() {
    let sandbox = Sandbox::new();
    sandbox.copy_fixture("qwen2", "changed");
    let mut weights = std::fs::read(sandbox.path("changed/model.safetensors")).unwrap();
    *weights.last_mut().unwrap() ^= 1;
    sandbox.write("changed/model.safetensors", weights);
    let line =
        |model: &str| format!("{TOKSCOPE} trace {model} --tokens 1 -o out --pipeline-parallel 2");
    for (model, reason) in
        [("changed", "has another model than rank 0"), ("./missing", "rank 1: ./missing")]
    {
        let programs = [(1, line(&fixture("qwen2"))), (1, line(model))];
        finish(&mut mpirun(&sandbox, &programs)).refused_for(reason);
    }
}

/// Each rank has a GPU, and the last one's shaders have a fault.
#[cfg(feature = "gpu")]
#[test]
fn verify_names_the_rank_at_fault() {
    let in_norm = ("rows", "/ f32(span) + epsilon", "/ f32(span + 1u) + epsilon");
    let in_rope = ("rows", "select(-sine, sine, is_second)", "select(sine, -sine, is_second)");
    // Only the halves of the matmuls that end a block are so narrow.
    let in_term =
        ("matvec", "total += lane_sums[", "total += select(1.0, 1.5, GROUPS == 1u) * lane_sums[");
    let cases = [
        (in_rope, layout(2, 1), "layers.1.q_rope"),
        (in_rope, layout(1, 3), "layers.0.q_rope"),
        (in_norm, layout(1, 2), "layers.0.attn_norm"),
        (in_term, layout(1, 2), "layers.0.attn_out"),
    ];
    cases.par_iter().for_each(|((file, old, new), (ranks, flags), hook)| {
        let sandbox = Sandbox::new();
        let text = std::fs::read_to_string(fixture(&format!(
            "../engine/src/kernels/gpu/shaders/{file}.wgsl"
        )));
        sandbox.write(&format!("shaders/{file}.wgsl"), text.unwrap().replace(old, new));
        let line = format!("{TOKSCOPE} {} --device gpu {flags}", verify("qwen2", "qwen2"));
        let programs =
            [(ranks - 1, line.clone()), (1, format!("env TOKSCOPE_SHADERS=shaders {line}"))];
        let report = json(finish(&mut mpirun(&sandbox, &programs)), 1);
        let first = &report["first_failure"];
        assert_eq!(json!([first["hook"], first["ranks"]]), json!([hook, [ranks - 1]]));
    });
}

#[cfg(feature = "gpu")]
#[test]
fn each_rank_has_its_own_device() {
    let sandbox = Sandbox::new();
    for (flags, exact) in [("--pipeline-parallel 2", ""), ("--tensor-parallel 2", "--exact")] {
        let line =
            format!("{TOKSCOPE} {} {flags} {exact}", verify("llama-mixed.gguf", "llama-mixed"));
        let programs = [(1, line.clone()), (1, format!("{line} --device gpu"))];
        let notes = json(finish(&mut mpirun(&sandbox, &programs)), 0)["notes"].to_string();
        assert!(notes.matches("MiB (gpu:").count() == 1 && notes.contains("thread"), "{notes}");
    }
}
